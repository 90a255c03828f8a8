"""The best recipe that has evidence, for each family. docs/methods.md gives the evidence."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ..vision.tower_settings import FamilyTraits, TowerSettings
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
FOR_VIDEO = replace(FOR_TILES, reuse_below=0.08)
PIXELPRUNE, LOSSLESS = TowerSettings(pixelprune=True), TowerSettings(lossless=True)
TOWERS = {"idefics3": FOR_TILES, "smolvlm": FOR_VIDEO, "qwen3_vl": PIXELPRUNE}  # by `model_type`
WITH_SPARSEVLM = ("llava",)


@dataclass(frozen=True, kw_only=True)
class Auto(SparseVLM):
    """The best recipe that has evidence for the model's family. SmolVLM gets fewer tiles, merged patches and reuse
    across frames, Qwen3-VL gets PixelPrune, and LLaVA-1.5 SparseVLM. Any other gets only the savings that lose nothing.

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
        family.require_support(self.tower or TowerSettings())
        tower = self.tower or TOWERS.get(family.model_type)
        if family.tiled:
            return replace(self, tower=tower).for_model(tiled=True)
        if self._has_budget or self.pruning_loc is not None:
            filled = self._with_stages()
        elif family.model_type in WITH_SPARSEVLM:  # its authors' code renumbers
            filled = replace(self._with_stages(), renumber_positions=True)
        else:
            filled = replace(self, keep=1.0, tower=tower or (LOSSLESS if family.tower_fields else None))
        return SparseVLM.for_model(filled, bool(family.tower_fields))

    def for_model(self, tiled: bool) -> PruningSettings:
        if not tiled:
            return SparseVLM.for_model(self._with_stages(), tiled)
        if self.pruning_loc is not None and not self._has_budget:
            raise ValueError("Method 'auto' has no stages on this model for pruning_loc to place. Also give keep.")
        return replace(self, tower=self.tower or FOR_TILES, keep=self.keep if self._has_budget else 1.0)

    def _with_stages(self) -> "Auto":
        return self if self._has_budget else replace(self, retained_tokens=SparseVLM().retained_tokens)


def lacks_evidence(settings: PruningSettings) -> bool:
    """Whether these are what `auto` means for a family on which no lossy recipe has been shown to work."""
    return settings.method == "auto" and not settings.drops_tokens and settings.tower in (None, LOSSLESS)


def with_first_recipe(settings: PruningSettings) -> PruningSettings:
    """What the same request for `auto` meant in the first release. A run that was begun with it goes on with it."""
    if not isinstance(settings, Auto):
        return settings
    if settings.tower in (FOR_TILES, FOR_VIDEO):
        return replace(settings, tower=FIRST_FOR_TILES)
    if settings.tower in (PIXELPRUNE, LOSSLESS, None) and settings.keep == 1:
        return replace(settings, tower=None, keep=None, retained_tokens=SparseVLM().retained_tokens)
    if settings.tower is None and settings.retained_tokens == SparseVLM().retained_tokens:
        return replace(settings, renumber_positions=False)
    return settings
