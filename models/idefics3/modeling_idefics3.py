"""Idefics3 and SmolVLM with a tower that saves work and a pruning language model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, Idefics3ForConditionalGeneration, Idefics3Model, Idefics3PreTrainedModel
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import LeanCausalLMOutput, LeanModelOutput, PrunedBackbone, PrunedHead
from ..llama.modeling_llama import LeanLlamaModel
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings
from .configuration_idefics3 import LeanIdefics3Config
from .merging_tower import MergingTower
from .tile_encoding import TileEncoder, token_cues
from .tile_layout import read_layout


class LeanIdefics3Model(Idefics3Model, PrunedBackbone):
    """An `Idefics3Model` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanIdefics3Config
    image_options = ("pixel_attention_mask",)

    def __init__(self, config: LeanIdefics3Config) -> None:
        config = LeanIdefics3Config.from_stock(config)
        Idefics3PreTrainedModel.__init__(self, config)  # Idefics3Model's would build a second language model
        config.pruning_settings()
        vision = config.vision_config
        self.padding_idx, self.vocab_size = config.text_config.pad_token_id, config.text_config.vocab_size
        self.image_seq_len = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2
        self.image_token_id = config.image_token_id
        self.vision_model = MergingTower._from_config(vision)
        self.connector = Idefics3Connector(config)
        self.text_model = LeanLlamaModel._from_config(config.text_config)
        self.post_init()

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if settings.changes_tower:
            return TileEncoder(self, settings).encode(tokens, visual, pixel_values, options.get("pixel_attention_mask"))
        if not settings.needs_cues:
            return self.get_image_features(pixel_values, return_dict=True, **options)
        images = self.get_image_features(pixel_values, return_dict=True, **options | {"output_hidden_states": True})
        cues = token_cues(self, images.hidden_states[-2]).flatten(0, 1)
        return LeanImageOutput(**images, cues=[cues])

    def find_skipped(self, tokens: Tensor, visual: Tensor, shown: Tensor) -> Tensor:
        """A tile that is left out takes its delimiter and tag along. The separators of all other tiles stay."""
        skipped = torch.zeros_like(visual)
        for row, (ids, marks, is_shown) in enumerate(zip(tokens, visual, shown.tolist(), strict=True)):
            for image in read_layout(ids, marks, self.image_seq_len):
                for span in image.surplus([is_shown[start] for start in image.starts]):
                    skipped[row, span] = True
        return skipped

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        *,
        mm_encoder_outputs: dict[str, Any] | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        return self.pruned_forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            mm_encoder_outputs=mm_encoder_outputs,
            use_cache=self.config.use_cache if use_cache is None else use_cache,
            **kwargs,
        )


class LeanIdefics3ForConditionalGeneration(PrunedGenerationMixin, Idefics3ForConditionalGeneration, PrunedHead):
    """An `Idefics3ForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanIdefics3Config

    def __init__(self, config: LeanIdefics3Config) -> None:
        config = LeanIdefics3Config.from_stock(config)
        Idefics3PreTrainedModel.__init__(self, config)
        self.image_token_id, self.vocab_size = config.image_token_id, config.text_config.vocab_size
        self.model = LeanIdefics3Model(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, self.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanCausalLMOutput:
        """Also takes this call's `pruning`, a `prompt_mask` that is false on answers, and `output_pruning`."""
        return self.pruned_forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            pixel_attention_mask=pixel_attention_mask,
            mm_encoder_outputs=mm_encoder_outputs,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            pruning=pruning,
            prompt_mask=prompt_mask,
            output_pruning=output_pruning,
            **kwargs,
        )
