"""What the configs of models with linear attention share."""

from collections.abc import Mapping

from ..common.configuration_pruned import PrunedConfigMixin
from ..pruning.methods import Pruning, read_settings
from ..pruning.settings import PruningSettings, ResolvedPruning
from .hybrid_decoder import require_early_choice


class HybridConfigMixin(PrunedConfigMixin):
    supports_video = uses_mrope = True

    @staticmethod
    def read_pruning(value: Pruning | None) -> PruningSettings:
        """DivPrune takes SparseVLM's place as the method of a dict that names none."""
        return read_settings({"method": "divprune", **value} if isinstance(value, Mapping) else value)

    def resolve_pruning(self, override: Pruning | None = None) -> ResolvedPruning:
        resolved = super().resolve_pruning(override)
        if resolved is not override:
            require_early_choice(resolved.tokens, self.get_text_config().num_hidden_layers)
        return resolved
