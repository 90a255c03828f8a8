"""SmallVLM. Each image owns one run of visual tokens: its patches, row by row."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, Siglip2VisionConfig, Siglip2VisionModel
from transformers.activations import ACT2FN
from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import LeanCausalLMOutput, LeanModelOutput, PrunedBackbone, PrunedHead
from ..common.offloading import in_memory
from ..common.tower_cues import tower_cues
from ..llama.modeling_llama import LeanLlamaModel
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings
from .configuration_smallvlm import SmallVLMConfig


class PatchEmbeddings(Siglip2VisionEmbeddings):
    """The stock class casts the pixels to its linear layer's dtype, which is an integer once that is quantized."""

    def forward(self, pixel_values: Tensor, spatial_shapes: Tensor) -> Tensor:
        table = self.position_embedding.weight.unflatten(0, (self.position_embedding_size, -1))
        patches = self.patch_embedding(pixel_values.to(table.dtype))
        return patches + self.resize_positional_embeddings(table, spatial_shapes, max_length=patches.shape[1])


class SmallVLMTower(Siglip2VisionModel):
    _no_split_modules: ClassVar[list[str]] = ["PatchEmbeddings", *Siglip2VisionModel._no_split_modules]

    def __init__(self, config: Siglip2VisionConfig) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config)
        self.post_init()


class SmallVLMProjector(nn.Module):
    def __init__(self, config: SmallVLMConfig) -> None:
        super().__init__()
        width = config.text_config.hidden_size
        self.linear_1 = nn.Linear(config.vision_config.hidden_size, width)
        self.act = ACT2FN[config.projector_hidden_act]
        self.linear_2 = nn.Linear(width, width)

    def forward(self, patches: Tensor) -> Tensor:
        return self.linear_2(self.act(self.linear_1(patches)))


class SmallVLMPreTrainedModel(PreTrainedModel):
    config: SmallVLMConfig
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_attention_backend = True


class SmallVLMModel(SmallVLMPreTrainedModel, PrunedBackbone):
    """SmallVLM without its head. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    image_options = ("pixel_attention_mask", "spatial_shapes")

    def __init__(self, config: SmallVLMConfig) -> None:
        super().__init__(SmallVLMConfig.from_stock(config))
        config.pruning_settings()
        if config.image_token_id is None or not 0 <= config.image_token_id < config.text_config.vocab_size:
            raise ValueError(
                f"image_token_id is {config.image_token_id}, and the embeddings have {config.text_config.vocab_size} "
                "rows. Set it to the processor's image_token_id, and text_config.vocab_size above that."
            )
        self.vision_tower = SmallVLMTower._from_config(config.vision_config)
        self.multi_modal_projector = SmallVLMProjector(config)
        self.language_model = LeanLlamaModel._from_config(config.text_config)
        self.post_init()

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: Tensor,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        **kwargs: Any,
    ) -> LeanImageOutput:
        """The tower's output, and in `pooler_output` a tensor (tokens, text width) for each image."""
        if pixel_attention_mask is None or spatial_shapes is None:
            raise ValueError(
                "pixel_values need the processor's pixel_attention_mask and spatial_shapes. Pass all three."
            )
        tower = self.vision_tower
        pooling = [tower.head.attention.out_proj] if hasattr(tower, "head") else []
        with in_memory(tower.embeddings.position_embedding, *pooling):
            outputs = tower(pixel_values, pixel_attention_mask, spatial_shapes, return_dict=True, **kwargs)
        real = pixel_attention_mask.to(outputs.last_hidden_state.device, torch.bool)
        features = self.multi_modal_projector(outputs.last_hidden_state[real]).split(real.sum(1).tolist())
        return LeanImageOutput(**outputs, pooler_output=[*features])

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if not settings.needs_cues:
            return self.get_image_features(pixel_values, return_dict=True, **options)
        images = self.get_image_features(pixel_values, return_dict=True, **options | {"output_hidden_states": True})
        layer, inputs = self.vision_tower.encoder.layers[-1], images.hidden_states[-2]
        real = options["pixel_attention_mask"].to(inputs.device, torch.bool)
        cues = tower_cues(layer, inputs, has_class_token=False, real=real)
        return LeanImageOutput(**images, cues=[cues[real.to(cues.device)]])

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        return self.pruned_forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            pixel_values=pixel_values,
            pixel_attention_mask=pixel_attention_mask,
            spatial_shapes=spatial_shapes,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            mm_encoder_outputs=mm_encoder_outputs,
            **kwargs,
        )


class SmallVLMForConditionalGeneration(PrunedGenerationMixin, SmallVLMPreTrainedModel, PrunedHead):
    """SmallVLM, which prunes visual tokens by `config.pruning`. It takes the outputs of `SmallVLMProcessor`."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    _tp_plan: ClassVar[dict[str, str]] = {"lm_head": "colwise_gather_output"}  # a tied table is sharded

    def __init__(self, config: SmallVLMConfig) -> None:
        super().__init__(SmallVLMConfig.from_stock(config))
        self.model = SmallVLMModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    def get_image_features(self, *args: Any, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_image_features(*args, **kwargs)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        mm_encoder_outputs: dict[str, Any] | None = None,
        *,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        assistant_masks: Tensor | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanCausalLMOutput:
        """Also takes this call's `pruning`, a `prompt_mask` that is false on answers, and `output_pruning`.

        `assistant_masks` is not read. It is accepted since `apply_chat_template` returns it beside `prompt_mask`.
        """
        return self.pruned_forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            pixel_values=pixel_values,
            pixel_attention_mask=pixel_attention_mask,
            spatial_shapes=spatial_shapes,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            labels=labels,
            logits_to_keep=logits_to_keep,
            mm_encoder_outputs=mm_encoder_outputs,
            pruning=pruning,
            prompt_mask=prompt_mask,
            output_pruning=output_pruning,
            **kwargs,
        )
