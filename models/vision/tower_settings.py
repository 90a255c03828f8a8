"""The settings of a vision encoder (the "tower"): what work it saves, and what it reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ...processors.grid_choice import GridSettings
from ...utils.checks import InputError, require_count, require_known, require_share

# Answer files and work folders name settings by a digest, which an unused field beyond these must not change.
ALWAYS_STORED = ("tiles", "detail_loss", "merge_below", "merge_scenes_below")

# The fields that a kind of vision encoder follows.
PATCH_FIELDS = ("detail_loss", "merge_below", "merge_tiles_below", "keep_marks", "lossless")
ANYRES_FIELDS = ("tiles", *PATCH_FIELDS)
TILE_FIELDS = (*ANYRES_FIELDS, "merge_scenes_below", "scene_tiles", "in_processor", "reuse_below")
PIXELPRUNE_FIELDS = ("pixelprune", "pixelprune_threshold")
QWEN_FIELDS = (*PIXELPRUNE_FIELDS, "tiles", "reuse_below", "lossless")


@dataclass(frozen=True, kw_only=True)
class TowerSettings(GridSettings):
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
        keep_marks: Whatever the thresholds, a patch with a mark, such as faint or small print, is merged only with one
            that shows the same. In a video, a patch is computed again if a mark has come or gone.
        in_processor: Choose the grid from the original pixels, so that the other tiles are never made. The engine and
            a converted repository's `AutoProcessor` then do so. Given the stock processor's tiles, the model chooses.
        pixelprune: Leave out the cells that their neighbours predict, as the method `PixelPrune` does.
        pixelprune_threshold: Its `threshold`.
        reuse_below: In a video, a patch is computed again only if it or a neighbour differs by more than this from when
            it was last computed. The units are those of `merge_below`.
        lossless: Skip the work that cannot change the features, such as unread layers and repeated frames.
    """

    merge_below: float = 0.0
    merge_tiles_below: float = 0.0
    keep_marks: bool = False
    in_processor: bool = False
    pixelprune: bool = False
    pixelprune_threshold: float = 0.0
    reuse_below: float = 0.0
    lossless: bool = False

    def __post_init__(self) -> None:
        if self.tiles is not None:
            require_count("tiles", self.tiles)
        if self.scene_tiles is not None:
            require_count("scene_tiles", self.scene_tiles, least=2)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise InputError(f"{field.name} must be true or false; got {value!r}.")
            if field.type is float:
                require_share(field.name, value)
                object.__setattr__(self, field.name, float(value))
        if self.pixelprune_threshold and not self.pixelprune:
            raise InputError("pixelprune_threshold does nothing by itself. Also set pixelprune to true.")
        if self.pixelprune and self.tiles:
            raise InputError(
                "pixelprune reads the processor's own pixels. Leave out tiles, and give max_pixels instead."
            )

    @property
    def reuses(self) -> bool:
        return bool(self.reuse_below or self.lossless)

    @property
    def merges(self) -> bool:
        return bool(self.merge_below or self.merge_scenes_below or self.merge_tiles_below)

    def to_dict(self) -> dict[str, object]:
        values = asdict(self)
        return {name: values[name] for name in ALWAYS_STORED} | {name: own for name, own in values.items() if own}


class FamilyTraits(NamedTuple):
    """What settings must know of a family of models."""

    model_type: str
    tiled: bool  # whether it has SmolVLM's tiles
    tower_fields: tuple[str, ...]  # those of `TowerSettings` that its vision encoder follows
    auto_recipe: Mapping[str, Any] | None = None  # the fields of `Auto` that have evidence for the checkpoint

    def require_support(self, tower: TowerSettings) -> None:
        unknown = [name for name, value in asdict(tower).items() if value and name not in self.tower_fields]
        if unknown and self.tower_fields:
            raise InputError(
                f"The vision encoder of a {self.model_type} model cannot follow the tower setting {unknown[0]}. "
                f"Leave it out, or use one of: {', '.join(self.tower_fields)}."
            )


def read_tower(tower: object) -> TowerSettings | None:
    """Checked settings from settings or a dict of their fields. None if they save nothing."""
    if tower is None:
        return None
    values = asdict(tower) if is_dataclass(tower) and not isinstance(tower, type) else tower
    if not isinstance(values, Mapping):
        raise InputError(f'tower must be a dict, such as {{"tiles": 2}}; got {tower!r}.')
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
