"""What the LLaVA families share: a projector on a chosen layer of the vision encoder, and three language models."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig

from ..common.modeling_pruned import PrunedBackbone
from ..decoder.modeling_llama import lean_decoder
from ..vision.attention_stats import OVERVIEW, ProjectorInputs, compute_attention_stats
from ..vision.image_output import LeanImageOutput
from ..vision.tower_settings import EncoderSettings
from ..vision.vision_encoder import MediaInput


class LlavaBackbone(PrunedBackbone):
    projector_class: ClassVar[type]

    def __init__(self, config: PreTrainedConfig) -> None:
        self.build(config, self.projector_class)
        self.post_init()

    def build(self, config: PreTrainedConfig, projector_class: type) -> None:
        self.init_config(config)
        self.vision_tower = AutoModel.from_config(self.config.vision_config)
        self.multi_modal_projector = projector_class(self.config)
        self.language_model = lean_decoder(self.config.text_config)

    def option(self, name: str, media: MediaInput) -> Any:
        return getattr(self.config, name) if media.options.get(name) is None else media.options[name]

    def tile_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> Tensor:
        """`compute_attention_stats` of the layer that makes the features, for the patches that the projector gets."""
        source, tower = self.option("vision_feature_layer", media), self.vision_tower
        layer = max(max(i % len(hidden_states) for i in ([source] if isinstance(source, int) else source)) - 1, 0)
        stats = compute_attention_stats(tower.encoder.layers[layer], hidden_states[layer], self.has_class_token)
        return stats[:, 1:] if self.option("vision_feature_select_strategy", media) == "default" else stats

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        return [*self.tile_stats(media, hidden_states)]

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        """With the attention stats come the `projector_inputs`, if the features lack a class token that there is."""
        output = super().encode_batch(media, settings)
        if settings.attention_stats and self.drops_class_token(media):
            source = self.option("vision_feature_layer", media)
            layers = [output.hidden_states[index] for index in ([source] if isinstance(source, int) else source)]
            output.projector_inputs = self.projector_inputs(media, torch.cat(layers, dim=2))
        return output

    def drops_class_token(self, media: MediaInput) -> bool:
        is_default = self.option("vision_feature_select_strategy", media) == "default"
        return is_default and self.has_class_token and media.kind == "image"

    @property
    def has_class_token(self) -> bool:
        return hasattr(self.vision_tower.embeddings, "class_embedding")

    def projector_inputs(self, media: MediaInput, states: Tensor) -> list[Tensor]:
        return [*ProjectorInputs.packed(states, states.new_full(states.shape[:1], OVERVIEW))]

    def project(self, states: Tensor) -> Tensor:
        return self.multi_modal_projector(states)
