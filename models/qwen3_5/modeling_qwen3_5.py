"""Qwen3.5, which leaves out visual tokens before its language model's first layer."""

from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from .configuration_qwen3_5 import LeanQwen3_5Config
from .hybrid_decoder import HybridDecoder, HybridLayer
from .hybrid_layers import GatedAttention, HybridGenerationMixin, PackedDeltaNet


class LeanQwen3_5Attention(GatedAttention, stock.Qwen3_5Attention):
    pass


class LeanQwen3_5GatedDeltaNet(PackedDeltaNet, stock.Qwen3_5GatedDeltaNet):
    pass


class LeanQwen3_5DecoderLayer(HybridLayer, stock.Qwen3_5DecoderLayer):
    attention_class, linear_class = LeanQwen3_5Attention, LeanQwen3_5GatedDeltaNet


class LeanQwen3_5TextModel(HybridDecoder, stock.Qwen3_5TextModel):
    layer_class, rotary_class = LeanQwen3_5DecoderLayer, stock.Qwen3_5TextRotaryEmbedding
    _no_split_modules = ["LeanQwen3_5DecoderLayer"]


class LeanQwen3_5Model(QwenVLBackbone, stock.Qwen3_5Model):
    """A `Qwen3_5Model` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3_5Config
    forward = forward_like(stock.Qwen3_5Model)
    encoder_class, decoder_class = stock.Qwen3_5VisionModel, LeanQwen3_5TextModel


class LeanQwen3_5ForConditionalGeneration(HybridGenerationMixin, stock.Qwen3_5ForConditionalGeneration, PrunedHead):
    """A `Qwen3_5ForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3_5Config
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen3_5ForConditionalGeneration)

    def __init__(self, config: LeanQwen3_5Config) -> None:
        self.build(config, LeanQwen3_5Model)
