"""The settings of what is saved in a tower that works on tiles."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from difflib import get_close_matches
from numbers import Real
from typing import Any

from .budget import is_integer


@dataclass(frozen=True, kw_only=True)
class TowerSettings:
    """What to save. An image's detail is the energy of its edges, and a smaller grid loses the share that is too fine.

    Args:
        tiles: Scale each image down to at most this many tiles along its longer side. With 1, its overview is all.
        detail_loss: Take the fewest tiles, from 2 along the longer side, that lose less than this share of the detail.
        merge_below: Neighbouring patches go through the tower as one if they differ by less than this, in the units of
            `pixel_values`. SmolVLM has black at -1 and white at 1. Marks, such as print, keep the patches around them.
        merge_scenes_below: The same for a scene's tiles, with no regard for marks. A scene is an image with
            no main background colour and little detail beyond its overview, as small photos are.
    """

    tiles: int | None = None
    detail_loss: float = 0.0
    merge_below: float = 0.0
    merge_scenes_below: float = 0.0

    def __post_init__(self) -> None:
        if self.tiles is not None and (not is_integer(self.tiles) or self.tiles < 1):
            raise ValueError(f"tiles must be a whole number from 1 up; got {self.tiles!r}.")
        for name in ("detail_loss", "merge_below", "merge_scenes_below"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, such as 0.05; got {value!r}.")
            object.__setattr__(self, name, float(value))


def read_tower(tower: Any) -> TowerSettings | None:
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


def require_known(name: object, known: Collection[str], kind: str) -> None:
    if name not in known:
        nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0)[0]
        raise ValueError(f"Unknown {kind} {name!r}. Did you mean {nearest!r}? Valid: {', '.join(known)}.")
