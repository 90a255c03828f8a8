"""Qwen3-VL with a pruning language model. Its tower also adds features after each of the first layers."""

from typing import Any

from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLForConditionalGeneration,
    Qwen3VLModel,
    Qwen3VLTextAttention,
    Qwen3VLTextDecoderLayer,
    Qwen3VLTextModel,
    Qwen3VLTextRotaryEmbedding,
    Qwen3VLVisionModel,
)

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..llama.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import QwenVLDecoder
from ..qwen_vl.qwen_generation import QwenVLGenerationMixin
from .configuration_qwen3_vl import LeanQwen3VLConfig


class LeanQwen3VLTextAttention(PruningAttention, Qwen3VLTextAttention):
    pass


class LeanQwen3VLTextDecoderLayer(PruningLayer, Qwen3VLTextDecoderLayer):
    attention_class = LeanQwen3VLTextAttention


class LeanQwen3VLTextModel(QwenVLDecoder, Qwen3VLTextModel):
    layer_class, rotary_class = LeanQwen3VLTextDecoderLayer, Qwen3VLTextRotaryEmbedding
    _no_split_modules = ["LeanQwen3VLTextDecoderLayer"]  # noqa: RUF012

    def run_stock(
        self, inputs: dict[str, Any], visual: Tensor | None, places: Tensor | None, later_features: Tensor | None
    ) -> Any:
        if later_features is not None:
            by_layer = later_features[visual].split(self.config.hidden_size, dim=1)
            inputs = inputs | {"visual_pos_masks": visual, "deepstack_visual_embeds": by_layer}
        return super().run_stock(inputs, visual, places, later_features)


class LeanQwen3VLModel(QwenVLBackbone, Qwen3VLModel):
    """A `Qwen3VLModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3VLConfig
    forward = forward_like(Qwen3VLModel)

    def __init__(self, config: LeanQwen3VLConfig) -> None:
        self.build(config, Qwen3VLVisionModel, LeanQwen3VLTextModel)
        self.post_init()


class LeanQwen3VLForConditionalGeneration(QwenVLGenerationMixin, Qwen3VLForConditionalGeneration, PrunedHead):
    """A `Qwen3VLForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3VLConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(Qwen3VLForConditionalGeneration)

    def __init__(self, config: LeanQwen3VLConfig) -> None:
        self.build(config, LeanQwen3VLModel)
