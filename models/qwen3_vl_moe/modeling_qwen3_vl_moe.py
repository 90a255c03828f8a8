"""Qwen3-VL-MoE with a pruning language model. A token that is pruned reaches no later expert."""

from transformers.models.qwen3_vl_moe import modeling_qwen3_vl_moe as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..decoder.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.experts import ExpertsBackbone, StockExperts
from ..qwen_vl.qwen_decoder import DeepstackDecoder, QwenVLGenerationMixin
from .configuration_qwen3_vl_moe import LeanQwen3VLMoeConfig


class LeanQwen3VLMoeTextAttention(PruningAttention, stock.Qwen3VLMoeTextAttention):
    pass


class LeanQwen3VLMoeTextDecoderLayer(PruningLayer, stock.Qwen3VLMoeTextDecoderLayer):
    attention_class, has_llama_block = LeanQwen3VLMoeTextAttention, True


class LeanQwen3VLMoeTextModel(StockExperts, DeepstackDecoder, stock.Qwen3VLMoeTextModel):
    layer_class, rotary_class = LeanQwen3VLMoeTextDecoderLayer, stock.Qwen3VLMoeTextRotaryEmbedding
    _no_split_modules = ["LeanQwen3VLMoeTextDecoderLayer"]


class LeanQwen3VLMoeModel(ExpertsBackbone, stock.Qwen3VLMoeModel):
    """A `Qwen3VLMoeModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3VLMoeConfig
    forward = forward_like(stock.Qwen3VLMoeModel)
    encoder_class, decoder_class = stock.Qwen3VLMoeVisionModel, LeanQwen3VLMoeTextModel


class LeanQwen3VLMoeForConditionalGeneration(
    StockExperts, QwenVLGenerationMixin, stock.Qwen3VLMoeForConditionalGeneration, PrunedHead
):
    """A `Qwen3VLMoeForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3VLMoeConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen3VLMoeForConditionalGeneration)

    def __init__(self, config: LeanQwen3VLMoeConfig) -> None:
        self.build(config, LeanQwen3VLMoeModel)


read_older_names(LeanQwen3VLMoeForConditionalGeneration, "qwen3_vl_moe")
read_older_names(LeanQwen3VLMoeModel, "qwen3_vl_moe")
