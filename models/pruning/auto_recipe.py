"""The best recipe found for each kind of model."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ..vision.tower_settings import TowerSettings
from .settings import PruningSettings
from .sparsevlm import SparseVLM

FOR_TILES = TowerSettings(
    detail_loss=0.025,
    merge_below=0.04,
    merge_tiles_below=0.07,
    merge_scenes_below=0.2,
    scene_tiles=2,
    in_processor=True,
)
FIRST_FOR_TILES = TowerSettings(detail_loss=0.025, merge_below=0.04, merge_scenes_below=0.3)


@dataclass(frozen=True, kw_only=True)
class Auto(SparseVLM):
    """The best recipe found for the kind of model. A model that tiles images gets fewer tiles and merges patches
    that repeat; the language model then gets every token. Any other model gets SparseVLM (Zhang et al., ICML 2025).

    A model fills in the fields that are left out, and stores the result. So a converted model keeps its recipe.

    Args:
        keep: Also thin the language model's tokens to this share, by SparseVLM, whose other fields apply too.
    """

    method: ClassVar[str] = "auto"
    tower_is_optional: ClassVar[bool] = True

    def _settle_budget(self) -> None:
        if self.retained_tokens is not None:
            super()._settle_budget()

    def for_model(self, tiled: bool) -> PruningSettings:
        has_budget = self.keep is not None or self.retained_tokens is not None
        if tiled:
            if self.pruning_loc is not None and not has_budget:
                raise ValueError("Method 'auto' has no stages on this model for pruning_loc to place. Also give keep.")
            return replace(self, tower=self.tower or FOR_TILES, keep=self.keep if has_budget else 1.0)
        filled = self if has_budget else replace(self, retained_tokens=SparseVLM().retained_tokens)
        return SparseVLM.for_model(filled, tiled)


def with_first_recipe(settings: PruningSettings) -> PruningSettings:
    """What the same request for `auto` meant in the first release. A run that was begun with it goes on with it."""
    return (
        replace(settings, tower=FIRST_FOR_TILES)
        if settings.method == "auto" and settings.tower == FOR_TILES
        else settings
    )
