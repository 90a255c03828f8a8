"""The baseline that makes the image smaller."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...utils.checks import InputError
from ..vision.tower_settings import TowerSettings
from .settings import NoPruning, PruningSettings


@dataclass(frozen=True, kw_only=True)
class Downscale(PruningSettings):
    """Scale every image down, as a smaller `size` in the processor would. It is the baseline.

    Args:
        tiles: The most tiles along the longer side. With 1, the overview is all. On Qwen-VL a tile is 512 pixels.
    """

    method: ClassVar[str] = "downscale"
    tiles: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep not in (None, 1):
            raise InputError(f"Method 'downscale' has no keep={self.keep}. Set its budget with tiles, such as 2.")
        if self.tiles is None:
            raise InputError("tiles must be a whole number from 1 up; got None.")
        object.__setattr__(self, "tower", replace(self.tower or TowerSettings(), tiles=self.tiles))

    @property
    def drops_tokens(self) -> bool:
        return False

    def at_full_resolution(self) -> PruningSettings:
        return NoPruning(tower=self.tower).at_full_resolution()
