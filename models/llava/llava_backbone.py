"""What the LLaVA families share: a tower whose chosen layer feeds a projector, and one of three language models."""

from typing import Any

from torch import Tensor
from transformers import AutoModel, PreTrainedModel

from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import PrunedBackbone
from ..common.tower_cues import tower_cues
from ..llama.llama_relatives import lean_decoder
from ..pruning.settings import PruningSettings


class LlavaBackbone(PrunedBackbone):
    """A family adds `arrange_cues`."""

    def build(self, config: Any, projector_class: Any) -> None:
        """In place of the stock `__init__`, which would build a second language model."""
        PreTrainedModel.__init__(self, self.config_class.from_stock(config))
        self.config.pruning_settings()
        self.vision_tower = AutoModel.from_config(self.config.vision_config)
        self.multi_modal_projector = projector_class(self.config)
        self.language_model = lean_decoder(self.config.text_config)

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if not settings.needs_cues:
            return self.get_image_features(pixel_values, return_dict=True, **options)
        images = self.get_image_features(pixel_values, return_dict=True, **options | {"output_hidden_states": True})
        return LeanImageOutput(**images, cues=self.arrange_cues(self.tile_cues(images, options), options))

    def option(self, name: str, options: dict[str, Any]) -> Any:
        return getattr(self.config, name) if options.get(name) is None else options[name]

    def tile_cues(self, encoded: Any, options: dict[str, Any]) -> Tensor:
        """The `tower_cues` of the layer that makes the features, for the patches that the projector gets."""
        source, states = self.option("vision_feature_layer", options), encoded.hidden_states
        layer = max(max(index % len(states) for index in ([source] if isinstance(source, int) else source)) - 1, 0)
        has_class_token = hasattr(self.vision_tower.embeddings, "class_embedding")
        cues = tower_cues(self.vision_tower.encoder.layers[layer], states[layer], has_class_token)
        return cues[:, 1:] if self.option("vision_feature_select_strategy", options) == "default" else cues

    def arrange_cues(self, cues: Tensor, options: dict[str, Any]) -> list[Tensor]:
        """From (tiles, patches, size), a tensor for each image, in the order of its tokens."""
        return [*cues]
