"""PixelPrune: the cells that their neighbours predict enter neither the vision encoder nor the language model."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...utils.checks import InputError, require_share
from ..vision.tower_settings import TowerSettings
from .settings import NoPruning, PruningSettings


@dataclass(frozen=True, kw_only=True)
class PixelPrune(PruningSettings):
    """Leave out each token whose pixels repeat those of the neighbour that predicts them. For Qwen-VL's images.

    Wang et al., "PixelPrune: Pixel-Level Adaptive Visual Token Reduction via Predictive Coding", 2026,
    https://arxiv.org/abs/2604.00886.

    Args:
        threshold: The largest difference of any pixel that counts as a repeat. From black to white is 1.
    """

    method: ClassVar[str] = "pixelprune"
    needs_question: ClassVar[bool] = False
    threshold: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("keep", "audio_keep"):
            if (share := getattr(self, name)) not in (None, 1):
                raise InputError(
                    f"Method 'pixelprune' has no {name}={share}: the image decides. To prune further, give another "
                    'method and the tower {"pixelprune": true}.'
                )
        require_share("threshold", self.threshold)
        tower = self.tower or TowerSettings()
        tower = replace(tower, pixelprune=True, pixelprune_threshold=self.threshold or tower.pixelprune_threshold)
        object.__setattr__(self, "tower", tower)

    @property
    def drops_tokens(self) -> bool:
        return False

    def at_full_resolution(self) -> PruningSettings:
        return NoPruning(tower=self.tower).at_full_resolution()
