"""The settings of a vision encoder (the "tower"): what work it saves, and what it reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ...processors.checks import require_count, require_known, require_share

# Answer files and work folders name settings by a digest, which an unused field beyond these must not change.
ALWAYS_STORED = ("tiles", "detail_loss", "merge_below", "merge_scenes_below")


@dataclass(frozen=True, kw_only=True)
class TowerSettings:
    """What to save. An image's detail is the energy of its edges, and a smaller grid loses the share that is too fine.

    Args:
        tiles: Scale each image down to at most this many tiles along its longer side. With 1, its overview is all.
        detail_loss: Take the fewest tiles, from 2 along the longer side, that lose less than this share of the detail.
        merge_below: Neighbouring patches are encoded as one if they differ by less than this, in the units of
            `pixel_values`. SmolVLM has black at -1 and white at 1. Marks, such as print, keep the patches around them.
        merge_scenes_below: The same for a scene's tiles, with no regard for marks. A scene is an image with
            no main background colour and little detail beyond its overview, as small photos are.
        scene_tiles: As `tiles`, from 2 up, for scenes. With it, an image may be a scene however much detail it has.
        merge_tiles_below: As `merge_scenes_below`, for the tiles of other images. `merge_below` is then for overviews.
        in_processor: Choose the grid from the original pixels, so that the other tiles are never made. The engine and
            a converted repository's `AutoProcessor` then do so. Given the stock processor's tiles, the model chooses.
    """

    tiles: int | None = None
    detail_loss: float = 0.0
    merge_below: float = 0.0
    merge_scenes_below: float = 0.0
    scene_tiles: int | None = None
    merge_tiles_below: float = 0.0
    in_processor: bool = False

    def __post_init__(self) -> None:
        if self.tiles is not None:
            require_count("tiles", self.tiles)
        if self.scene_tiles is not None:
            require_count("scene_tiles", self.scene_tiles, least=2)
        if not isinstance(self.in_processor, bool):
            raise ValueError(f"in_processor must be true or false; got {self.in_processor!r}.")
        for name in ("detail_loss", "merge_below", "merge_scenes_below", "merge_tiles_below"):
            require_share(name, getattr(self, name))
            object.__setattr__(self, name, float(getattr(self, name)))

    def to_dict(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value or name in ALWAYS_STORED}


def read_tower(tower: object) -> TowerSettings | None:
    """Checked settings from settings or a dict of their fields. None if they save nothing."""
    if tower is None:
        return None
    values = asdict(tower) if is_dataclass(tower) and not isinstance(tower, type) else tower
    if not isinstance(values, Mapping):
        raise ValueError(f'tower must be a dict, such as {{"tiles": 2}}; got {tower!r}.')
    for name in values:
        require_known(name, [field.name for field in fields(TowerSettings)], "tower setting")
    settings = TowerSettings(**values)
    return None if settings == TowerSettings() else settings


class TokenSelector(Protocol):
    def needed_tokens(self, tokens: int, depth: int) -> Tensor | None: ...


class EncoderSettings(NamedTuple):
    """The part of a call's pruning that the vision encoder follows. By default it is the stock encoder."""

    tower: TowerSettings | None = None
    is_optional: bool = False  # whether input that allows no savings is encoded in full, and not refused
    attention_stats: bool = False  # whether to compute them
    selector: TokenSelector | None = None  # a method that knows in advance which of a row's tokens it needs
