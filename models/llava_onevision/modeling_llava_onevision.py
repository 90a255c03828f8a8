"""LLaVA-OneVision with a pruning language model. A row's images and videos share one budget."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import LlavaOnevisionForConditionalGeneration, LlavaOnevisionModel
from transformers.models.llava_onevision.modeling_llava_onevision import LlavaOnevisionMultiModalProjector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import PrunedHead
from ..common.offloading import NewlineStaysInMemory, in_memory
from ..common.stock_likeness import forward_like, read_older_names
from ..llava.anyres_backbone import AnyResBackbone
from ..pruning.settings import PruningSettings
from .configuration_llava_onevision import LeanLlavaOnevisionConfig


class LeanLlavaOnevisionModel(AnyResBackbone, LlavaOnevisionModel):
    """A `LlavaOnevisionModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaOnevisionConfig
    kinds = ("image", "video")
    video_options = ("vision_feature_layer", "vision_feature_select_strategy")
    image_options = (*video_options, "image_sizes", "vision_aspect_ratio", "batch_num_images")
    unread_inputs = ("image_sizes_videos",)
    forward = forward_like(LlavaOnevisionModel)

    def __init__(self, config: LeanLlavaOnevisionConfig) -> None:
        self.build(config, LlavaOnevisionMultiModalProjector)
        self.post_init()

    def encode_videos(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        options |= {"output_hidden_states": True} if settings.needs_cues else {}
        with in_memory(self):
            videos = self.get_video_features(pixel_values, return_dict=True, **options)
        if not settings.needs_cues:
            return videos
        cues = self.apply_pooling(self.tile_cues(videos, options).contiguous())  # (videos * frames, tokens, size)
        return LeanImageOutput(**videos, cues=[*pad(cues.reshape(len(pixel_values), -1, cues.shape[-1]), (0, 0, 0, 1))])

    def tile_counts(self, options: dict[str, Any]) -> list[int]:
        """An image is cut into tiles only if its row has no other."""
        counts = super().tile_counts(options)
        if options.get("batch_num_images") is None:
            return counts
        is_alone = [images == 1 for images in options["batch_num_images"] for _ in range(images)]
        return [count if alone else 1 for count, alone in zip(counts, is_alone, strict=True)]

    def pack(self, images: Sequence[Tensor], newline: Tensor, options: dict[str, Any]) -> list[Tensor]:
        ratio = self.option("vision_aspect_ratio", options)
        return self.pack_image_features(images, options["image_sizes"], newline, ratio)[0]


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
