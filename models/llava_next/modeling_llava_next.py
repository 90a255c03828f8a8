"""LLaVA-NeXT with a pruning language model."""

from collections.abc import Sequence

from torch import Tensor
from transformers import LlavaNextForConditionalGeneration, LlavaNextModel
from transformers.models.llava_next.modeling_llava_next import LlavaNextMultiModalProjector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import NewlineStaysInMemory, forward_like, read_older_names
from ..llava.anyres_backbone import AnyResBackbone
from ..vision.vision_encoder import MediaInput
from .configuration_llava_next import LeanLlavaNextConfig


class LeanLlavaNextModel(AnyResBackbone, LlavaNextModel):
    """A `LlavaNextModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaNextConfig
    image_options = ("vision_feature_layer", "vision_feature_select_strategy", "image_sizes")
    forward = forward_like(LlavaNextModel)
    projector_class = LlavaNextMultiModalProjector

    def pack(self, images: Sequence[Tensor], newline: Tensor, media: MediaInput) -> list[Tensor]:
        strategy = self.option("vision_feature_select_strategy", media)
        return self.pack_image_features(images, media.options["image_sizes"], strategy, newline)[0]


class LeanLlavaNextForConditionalGeneration(
    NewlineStaysInMemory, PrunedGenerationMixin, LlavaNextForConditionalGeneration, PrunedHead
):
    """A `LlavaNextForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanLlavaNextConfig
    forward = forward_like(LlavaNextForConditionalGeneration)

    def __init__(self, config: LeanLlavaNextConfig) -> None:
        self.build(config, LeanLlavaNextModel)


read_older_names(LeanLlavaNextForConditionalGeneration, "llava_next")
read_older_names(LeanLlavaNextModel, "LlavaModel")
