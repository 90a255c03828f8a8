"""What the LLaVA families share: a projector on a chosen layer of the vision encoder, and three language models."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from transformers import AutoModel, PreTrainedConfig

from ..common.modeling_pruned import PrunedBackbone
from ..llama.modeling_llama import lean_decoder
from ..vision.attention_stats import compute_attention_stats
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
        has_class_token = hasattr(tower.embeddings, "class_embedding")
        stats = compute_attention_stats(tower.encoder.layers[layer], hidden_states[layer], has_class_token)
        return stats[:, 1:] if self.option("vision_feature_select_strategy", media) == "default" else stats

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        return [*self.tile_stats(media, hidden_states)]
