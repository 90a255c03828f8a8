"""Qwen3-VL with a pruning language model, to whose first layers the vision encoder adds deepstack features."""

from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..decoder.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import DeepstackDecoder, QwenVLGenerationMixin
from .configuration_qwen3_vl import LeanQwen3VLConfig


class LeanQwen3VLTextAttention(PruningAttention, stock.Qwen3VLTextAttention):
    pass


class LeanQwen3VLTextDecoderLayer(PruningLayer, stock.Qwen3VLTextDecoderLayer):
    attention_class, has_llama_block = LeanQwen3VLTextAttention, True


class LeanQwen3VLTextModel(DeepstackDecoder, stock.Qwen3VLTextModel):
    layer_class, rotary_class = LeanQwen3VLTextDecoderLayer, stock.Qwen3VLTextRotaryEmbedding
    _no_split_modules = ["LeanQwen3VLTextDecoderLayer"]


class LeanQwen3VLModel(QwenVLBackbone, stock.Qwen3VLModel):
    """A `Qwen3VLModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3VLConfig
    forward = forward_like(stock.Qwen3VLModel)
    encoder_class, decoder_class = stock.Qwen3VLVisionModel, LeanQwen3VLTextModel


class LeanQwen3VLForConditionalGeneration(QwenVLGenerationMixin, stock.Qwen3VLForConditionalGeneration, PrunedHead):
    """A `Qwen3VLForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3VLConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen3VLForConditionalGeneration)

    def __init__(self, config: LeanQwen3VLConfig) -> None:
        self.build(config, LeanQwen3VLModel)
