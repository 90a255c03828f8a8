"""LLaVA with a pruning language model. Every image token is a visual token."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, Cache, LlavaForConditionalGeneration, LlavaModel, LlavaPreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import LeanCausalLMOutput, LeanModelOutput, PrunedBackbone, PrunedHead
from ..common.tower_cues import tower_cues
from ..llama.modeling_llama import LeanLlamaModel
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings
from .configuration_llava import LeanLlavaConfig


class LeanLlavaModel(LlavaModel, PrunedBackbone):
    """A `LlavaModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanLlavaConfig
    image_options = ("vision_feature_layer", "vision_feature_select_strategy", "image_sizes")

    def __init__(self, config: LeanLlavaConfig) -> None:
        config = LeanLlavaConfig.from_stock(config)
        LlavaPreTrainedModel.__init__(self, config)  # LlavaModel's would build a second language model
        config.pruning_settings()
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = LlavaMultiModalProjector(config)
        self.language_model = LeanLlamaModel._from_config(config.text_config)
        self.post_init()

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if not settings.needs_cues:
            return self.get_image_features(pixel_values, return_dict=True, **options)
        images = self.get_image_features(pixel_values, return_dict=True, **options | {"output_hidden_states": True})
        source = options.get("vision_feature_layer")
        source = self.config.vision_feature_layer if source is None else source
        source = max(index % len(images.hidden_states) for index in ([source] if isinstance(source, int) else source))
        layer = max(source - 1, 0)  # the one that makes the features
        has_class_token = hasattr(self.vision_tower.embeddings, "class_embedding")
        cues = tower_cues(self.vision_tower.encoder.layers[layer], images.hidden_states[layer], has_class_token)
        pairs = zip(cues, images.pooler_output, strict=True)
        return LeanImageOutput(**images, cues=[own[-len(features) :] for own, features in pairs])

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        return self.pruned_forward(
            input_ids=input_ids,
            pixel_values=pixel_values,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            mm_encoder_outputs=mm_encoder_outputs,
            **kwargs,
        )


class LeanLlavaForConditionalGeneration(PrunedGenerationMixin, LlavaForConditionalGeneration, PrunedHead):
    """A `LlavaForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanLlavaConfig

    def __init__(self, config: LeanLlavaConfig) -> None:
        config = LeanLlavaConfig.from_stock(config)
        LlavaPreTrainedModel.__init__(self, config)
        self.model = LeanLlavaModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        vision_feature_layer: int | list[int] | None = None,
        vision_feature_select_strategy: str | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        image_sizes: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        *,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanCausalLMOutput:
        """Also takes this call's `pruning`, a `prompt_mask` that is false on answers, and `output_pruning`."""
        return self.pruned_forward(
            input_ids=input_ids,
            pixel_values=pixel_values,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            vision_feature_layer=vision_feature_layer,
            vision_feature_select_strategy=vision_feature_select_strategy,
            labels=labels,
            logits_to_keep=logits_to_keep,
            image_sizes=image_sizes,
            mm_encoder_outputs=mm_encoder_outputs,
            pruning=pruning,
            prompt_mask=prompt_mask,
            output_pruning=output_pruning,
            **kwargs,
        )


# transformers renames the tensors of older checkpoints, such as llava-hf/llava-1.5-7b-hf, only for classes it knows.
for _ours, _stock in ((LeanLlavaForConditionalGeneration, "llava"), (LeanLlavaModel, "LlavaModel")):
    register_checkpoint_conversion_mapping(_ours.__name__, get_checkpoint_conversion_mapping(_stock), overwrite=True)
