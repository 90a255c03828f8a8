"""What the families with mixtures of experts share."""

from typing import Any

from ...utils.checks import InputError
from ..common.modeling_pruned import LeanModelOutput
from .qwen_backbone import QwenVLBackbone


class StockExperts:
    """transformers looks in a class's own module for the experts, and would give ours their slowest implementation."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        stock: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models"))
        return stock._can_set_experts_implementation()


class ExpertsBackbone(StockExperts, QwenVLBackbone):
    def pruned_forward(self, *, output_router_logits: bool | None = None, **inputs: Any) -> LeanModelOutput:
        if self.config.get_text_config().output_router_logits or output_router_logits:
            raise InputError(
                "A pruned model's layers route different tokens, so it gives no router logits and no load-balancing "
                "loss. Set output_router_logits to false, in text_config too, or use the stock class."
            )
        return super().pruned_forward(**inputs)
