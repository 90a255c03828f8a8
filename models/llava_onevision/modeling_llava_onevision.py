"""LLaVA-OneVision with a pruning language model. A row's images and videos share one budget."""

from collections.abc import Sequence
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import LlavaOnevisionForConditionalGeneration, LlavaOnevisionModel
from transformers.models.llava_onevision.modeling_llava_onevision import LlavaOnevisionMultiModalProjector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import NewlineStaysInMemory, forward_like, read_older_names
from ..llava.anyres_backbone import AnyResBackbone
from ..vision.vision_encoder import MediaInput, TokenMap, VisionEncoder
from .configuration_llava_onevision import LeanLlavaOnevisionConfig


class LeanLlavaOnevisionModel(AnyResBackbone, LlavaOnevisionModel):
    """A `LlavaOnevisionModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaOnevisionConfig
    kinds = ("image", "video")
    video_options = ("vision_feature_layer", "vision_feature_select_strategy")
    image_options = (*video_options, "image_sizes", "vision_aspect_ratio", "batch_num_images")
    unread_inputs = ("image_sizes_videos",)
    forward = forward_like(LlavaOnevisionModel)
    projector_class = LlavaOnevisionMultiModalProjector

    def pack(self, images: Sequence[Tensor], newline: Tensor, media: MediaInput) -> list[Tensor]:
        ratio = self.option("vision_aspect_ratio", media)
        return self.pack_image_features(images, media.options["image_sizes"], newline, ratio)[0]

    def pack_video(self, frames: Tensor, newline: Tensor) -> Tensor:
        pooled = self.apply_pooling(frames.contiguous()).flatten(0, 1)
        return torch.cat([pooled, newline[None].to(pooled)])

    def tile_counts(self, media: MediaInput) -> list[int]:
        """An image is cut into tiles only if its row has no other."""
        counts, per_row = super().tile_counts(media), media.options.get("batch_num_images")
        is_alone = [n == 1 for n in ([1] * len(counts) if per_row is None else per_row) for _ in range(n)]
        return [count if alone else 1 for count, alone in zip(counts, is_alone, strict=False)]

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        if media.kind == "image":
            return super().attention_stats(media, hidden_states)
        stats = self.apply_pooling(self.tile_stats(media, hidden_states).contiguous())  # (all frames, tokens, size)
        return [*pad(stats.reshape(len(media.pixels), -1, stats.shape[-1]), (0, 0, 0, 1))]

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        if media.kind == "video":
            return VisionEncoder.split_media(self, media)
        return [  # an image without tiles says that its row has another
            one.item(0, one.pixels, batch_num_images=[1 if one.pixels.shape[1] > 1 else 2])
            for one in super().split_media(media)
        ]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        if media.kind == "image":
            return super().token_map(media, tokens, shown)
        side = isqrt(tokens // media.pixels.shape[1])
        return TokenMap(torch.arange(tokens - 1).view(-1, side, side))  # a newline token ends the video


class LeanLlavaOnevisionForConditionalGeneration(
    NewlineStaysInMemory, PrunedGenerationMixin, LlavaOnevisionForConditionalGeneration, PrunedHead
):
    """A `LlavaOnevisionForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanLlavaOnevisionConfig
    forward = forward_like(LlavaOnevisionForConditionalGeneration)

    def __init__(self, config: LeanLlavaOnevisionConfig) -> None:
        self.build(config, LeanLlavaOnevisionModel)


read_older_names(LeanLlavaOnevisionForConditionalGeneration, "llava_next")
read_older_names(LeanLlavaOnevisionModel, "LlavaModel")
