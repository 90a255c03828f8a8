"""Qwen3.5 with experts, which leaves out visual tokens before its language model's first layer."""

from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..qwen3_5.hybrid_decoder import HybridDecoder, HybridLayer
from ..qwen3_5.hybrid_layers import GatedAttention, HybridGenerationMixin, PackedDeltaNet
from ..qwen_vl.experts import ExpertsBackbone, StockExperts
from .configuration_qwen3_5_moe import LeanQwen3_5MoeConfig


class LeanQwen3_5MoeAttention(GatedAttention, stock.Qwen3_5MoeAttention):
    pass


class LeanQwen3_5MoeGatedDeltaNet(PackedDeltaNet, stock.Qwen3_5MoeGatedDeltaNet):
    pass


class LeanQwen3_5MoeDecoderLayer(HybridLayer, stock.Qwen3_5MoeDecoderLayer):
    attention_class, linear_class = LeanQwen3_5MoeAttention, LeanQwen3_5MoeGatedDeltaNet


class LeanQwen3_5MoeTextModel(StockExperts, HybridDecoder, stock.Qwen3_5MoeTextModel):
    layer_class, rotary_class = LeanQwen3_5MoeDecoderLayer, stock.Qwen3_5MoeTextRotaryEmbedding
    _no_split_modules = ["LeanQwen3_5MoeDecoderLayer"]


class LeanQwen3_5MoeModel(ExpertsBackbone, stock.Qwen3_5MoeModel):
    """A `Qwen3_5MoeModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3_5MoeConfig
    forward = forward_like(stock.Qwen3_5MoeModel)
    encoder_class, decoder_class = stock.Qwen3_5MoeVisionModel, LeanQwen3_5MoeTextModel


class LeanQwen3_5MoeForConditionalGeneration(
    StockExperts, HybridGenerationMixin, stock.Qwen3_5MoeForConditionalGeneration, PrunedHead
):
    """A `Qwen3_5MoeForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3_5MoeConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen3_5MoeForConditionalGeneration)

    def __init__(self, config: LeanQwen3_5MoeConfig) -> None:
        self.build(config, LeanQwen3_5MoeModel)


read_older_names(LeanQwen3_5MoeTextModel, "qwen3_5_moe_text")
