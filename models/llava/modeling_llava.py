"""LLaVA with a pruning language model. Every image token is a visual token."""

from transformers import LlavaForConditionalGeneration, LlavaModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from .configuration_llava import LeanLlavaConfig
from .llava_backbone import LlavaBackbone


class LeanLlavaModel(LlavaBackbone, LlavaModel):
    """A `LlavaModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaConfig
    image_options = ("vision_feature_layer", "vision_feature_select_strategy", "image_sizes")
    forward = forward_like(LlavaModel)
    projector_class = LlavaMultiModalProjector


class LeanLlavaForConditionalGeneration(PrunedGenerationMixin, LlavaForConditionalGeneration, PrunedHead):
    """A `LlavaForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanLlavaConfig
    forward = forward_like(LlavaForConditionalGeneration)

    def __init__(self, config: LeanLlavaConfig) -> None:
        self.build(config, LeanLlavaModel)


read_older_names(LeanLlavaForConditionalGeneration, "llava")
read_older_names(LeanLlavaModel, "LlavaModel")
