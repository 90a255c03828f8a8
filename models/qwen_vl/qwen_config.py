"""What the configs of the Qwen-VL families share."""

from ..common.configuration_pruned import PrunedConfigMixin
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings


class QwenVLConfigMixin(PrunedConfigMixin):
    watches = True

    def check_language_model(self) -> None:
        super().check_language_model()
        if "sliding_attention" in (getattr(self.text_config, "layer_types", None) or ()):
            raise ValueError("A Qwen-VL with sliding-window layers is not supported. Set use_sliding_window to false.")

    def pruning_settings(self, override: Pruning | None = None) -> PruningSettings:
        settings = super().pruning_settings(override)
        if settings.renumber_positions:
            raise ValueError(
                "This model places tokens by time, row and column, which renumbering would erase. "
                "Leave out renumber_positions."
            )
        return settings
