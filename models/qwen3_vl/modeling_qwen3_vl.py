"""Qwen3-VL with a pruning language model, to whose first layers the vision encoder adds deepstack features."""

from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..llama.pruned_pass import DecoderInputs, MediaTokens
from ..llama.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import QwenVLDecoder, QwenVLGenerationMixin
from .configuration_qwen3_vl import LeanQwen3VLConfig


class LeanQwen3VLTextAttention(PruningAttention, stock.Qwen3VLTextAttention):
    pass


class LeanQwen3VLTextDecoderLayer(PruningLayer, stock.Qwen3VLTextDecoderLayer):
    attention_class = LeanQwen3VLTextAttention


class LeanQwen3VLTextModel(QwenVLDecoder, stock.Qwen3VLTextModel):
    layer_class, rotary_class = LeanQwen3VLTextDecoderLayer, stock.Qwen3VLTextRotaryEmbedding
    _no_split_modules = ["LeanQwen3VLTextDecoderLayer"]

    def run_stock(self, inputs: DecoderInputs, media: MediaTokens, **kwargs: object) -> BaseModelOutputWithPast:
        if media.deepstack_features is not None:
            by_layer = media.deepstack_features[media.visual].split(self.config.hidden_size, dim=1)
            kwargs |= {"visual_pos_masks": media.visual, "deepstack_visual_embeds": by_layer}
        return super().run_stock(inputs, media, **kwargs)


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
