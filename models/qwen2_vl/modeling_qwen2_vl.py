"""Qwen2-VL with a pruning language model. A row's images and videos share one budget."""

from collections.abc import Iterable

from torch import Tensor
from transformers.models.qwen2_vl import modeling_qwen2_vl as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..decoder.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import QwenVLDecoder, QwenVLGenerationMixin
from .configuration_qwen2_vl import LeanQwen2VLConfig


class LeanQwen2VLAttention(PruningAttention, stock.Qwen2VLAttention):
    pass


class LeanQwen2VLDecoderLayer(PruningLayer, stock.Qwen2VLDecoderLayer):
    attention_class, has_llama_block = LeanQwen2VLAttention, True


class LeanQwen2VLTextModel(QwenVLDecoder, stock.Qwen2VLTextModel):
    layer_class, rotary_class = LeanQwen2VLDecoderLayer, stock.Qwen2VLRotaryEmbedding
    _no_split_modules = ["LeanQwen2VLDecoderLayer"]


class LeanQwen2VLModel(QwenVLBackbone, stock.Qwen2VLModel):
    """A `Qwen2VLModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen2VLConfig
    forward = forward_like(stock.Qwen2VLModel)
    encoder_class, decoder_class = stock.Qwen2VisionTransformerPretrainedModel, LeanQwen2VLTextModel

    def video_offsets(self, grids: Tensor, seconds: Iterable[float | Tensor] | None) -> list[Tensor]:
        """A video is one run of tokens, whose time axis counts the frames."""
        return [*map(self.offsets, grids)]


class LeanQwen2VLForConditionalGeneration(QwenVLGenerationMixin, stock.Qwen2VLForConditionalGeneration, PrunedHead):
    """A `Qwen2VLForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen2VLConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen2VLForConditionalGeneration)

    def __init__(self, config: LeanQwen2VLConfig) -> None:
        self.build(config, LeanQwen2VLModel)


read_older_names(LeanQwen2VLForConditionalGeneration, "Qwen2VLForConditionalGeneration")
read_older_names(LeanQwen2VLModel, "Qwen2VLModel")
