"""LLaVA with a pruning language model. Every image token is a visual token."""

from transformers import LlavaForConditionalGeneration, LlavaModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..vision.group_layers import has_group_layers
from ..vision.vision_encoder import MediaInput
from .configuration_llava import LeanLlavaConfig
from .feature_encoding import encode_features
from .llava_backbone import LlavaBackbone


class LeanLlavaModel(LlavaBackbone, LlavaModel):
    """A `LlavaModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaConfig
    image_options = ("vision_feature_layer", "vision_feature_select_strategy", "image_sizes")
    forward = forward_like(LlavaModel)
    projector_class = LlavaMultiModalProjector

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        is_plain = has_group_layers(self.config.vision_config) and not hasattr(self.vision_tower, "_hf_hook")
        if media.graphs is None or media.options.get("image_sizes") is not None or not is_plain:
            return super().run_encoder(media)
        layers = self.option("vision_feature_layer", media)
        first = int(self.option("vision_feature_select_strategy", media) == "default")
        return encode_features(self.vision_tower, self.multi_modal_projector, media, layers, first)


class LeanLlavaForConditionalGeneration(PrunedGenerationMixin, LlavaForConditionalGeneration, PrunedHead):
    """A `LlavaForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanLlavaConfig
    forward = forward_like(LlavaForConditionalGeneration)

    def __init__(self, config: LeanLlavaConfig) -> None:
        self.build(config, LeanLlavaModel)


read_older_names(LeanLlavaForConditionalGeneration, "llava")
read_older_names(LeanLlavaModel, "LlavaModel")
