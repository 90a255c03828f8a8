"""Qwen2.5-VL with a pruning language model. A row's images and videos share one budget."""

from collections.abc import Iterable

from torch import Tensor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as stock

from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..decoder.pruning_layer import PruningAttention, PruningLayer
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import QwenVLDecoder, QwenVLGenerationMixin
from .configuration_qwen2_5_vl import LeanQwen2_5_VLConfig


class LeanQwen2_5_VLAttention(PruningAttention, stock.Qwen2_5_VLAttention):
    pass


class LeanQwen2_5_VLDecoderLayer(PruningLayer, stock.Qwen2_5_VLDecoderLayer):
    attention_class, has_llama_block = LeanQwen2_5_VLAttention, True


class LeanQwen2_5_VLTextModel(QwenVLDecoder, stock.Qwen2_5_VLTextModel):
    layer_class, rotary_class = LeanQwen2_5_VLDecoderLayer, stock.Qwen2_5_VLRotaryEmbedding
    _no_split_modules = ["LeanQwen2_5_VLDecoderLayer"]


class LeanQwen2_5_VLModel(QwenVLBackbone, stock.Qwen2_5_VLModel):
    """A `Qwen2_5_VLModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen2_5_VLConfig
    video_options = ("video_grid_thw", "second_per_grid_ts")
    forward = forward_like(stock.Qwen2_5_VLModel)
    encoder_class, decoder_class = stock.Qwen2_5_VisionTransformerPretrainedModel, LeanQwen2_5_VLTextModel

    def video_offsets(self, grids: Tensor, seconds: Iterable[float | Tensor] | None) -> list[Tensor]:
        """A video is one run of tokens, whose time axis follows the clock."""
        seconds = [1] * len(grids) if seconds is None else seconds
        rate = self.visual.config.tokens_per_second
        return [self.offsets(grid, rate * step) for grid, step in zip(grids, seconds, strict=True)]


class LeanQwen2_5_VLForConditionalGeneration(
    QwenVLGenerationMixin, stock.Qwen2_5_VLForConditionalGeneration, PrunedHead
):
    """A `Qwen2_5_VLForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen2_5_VLConfig
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen2_5_VLForConditionalGeneration)

    def __init__(self, config: LeanQwen2_5_VLConfig) -> None:
        self.build(config, LeanQwen2_5_VLModel)


read_older_names(LeanQwen2_5_VLForConditionalGeneration, "Qwen2VLForConditionalGeneration")
read_older_names(LeanQwen2_5_VLModel, "Qwen2VLModel")
