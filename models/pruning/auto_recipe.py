"""The default method, which a model's config fills in. docs/methods.md gives the evidence for each recipe."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...utils.checks import InputError
from ..vision.tower_settings import FamilyTraits, TowerSettings
from .settings import PruningSettings
from .sparsevlm import SparseVLM

LOSSLESS = TowerSettings(lossless=True)


@dataclass(frozen=True, kw_only=True)
class Auto(SparseVLM):
    """The recipe that has been shown to keep the checkpoint's score. Without one, only the savings that lose nothing.

    A model fills in the fields that are left out, and stores the result. So a converted model keeps its recipe.

    Args:
        keep: Thin the language model's tokens to this share, by SparseVLM, whose other fields apply too. Only SmolVLM's
            `tower` is then filled in.
    """

    method: ClassVar[str] = "auto"
    tower_is_optional: ClassVar[bool] = True

    def _settle_budget(self) -> None:
        if self.retained_tokens is not None:
            super()._settle_budget()

    @property
    def _has_budget(self) -> bool:
        return self.keep is not None or self.retained_tokens is not None

    def for_family(self, family: FamilyTraits) -> PruningSettings:
        recipe = Auto(**family.auto_recipe or {"tower": LOSSLESS if "lossless" in family.tower_fields else None})
        tower = self.tower or recipe.tower
        if self._has_budget:
            filled = replace(self, tower=tower) if family.tiled else self
        elif self.pruning_loc is not None:
            if family.tiled:
                raise InputError("Method 'auto' has no stages on this model for pruning_loc to place. Also give keep.")
            filled = replace(self, retained_tokens=SparseVLM().retained_tokens)
        elif recipe._has_budget:
            filled = replace(self, retained_tokens=recipe.retained_tokens, renumber_positions=recipe.renumber_positions)
        else:
            filled = replace(self, keep=1.0, tower=tower)
        return SparseVLM.for_family(filled, family)


def lacks_evidence(settings: PruningSettings) -> bool:
    """Whether these are what `auto` means for a checkpoint on which no lossy recipe has been shown to work."""
    return settings.method == "auto" and not settings.drops_tokens and settings.tower in (None, LOSSLESS)
