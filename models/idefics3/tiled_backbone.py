"""What Idefics3 and SmolVLM2 share: the same tower, which saves work on an image's tiles, and a pruning Llama."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import LeanModelOutput, PrunedBackbone
from ..llama.modeling_llama import LeanLlamaModel
from ..pruning.batching import send
from ..pruning.settings import PruningSettings
from .merging_tower import MergingTower
from .tile_encoding import TileEncoder, token_cues
from .tile_layout import read_layouts


class TiledBackbone(PrunedBackbone):
    image_options = ("pixel_attention_mask",)

    def build(self, config: Any, connector_class: Any) -> None:
        """In place of the stock `__init__`, which would build a second language model."""
        config = self.config_class.from_stock(config)
        PreTrainedModel.__init__(self, config)
        config.pruning_settings()
        vision = config.vision_config
        self.padding_idx, self.vocab_size = config.text_config.pad_token_id, config.text_config.vocab_size
        self.image_seq_len = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2
        self.image_token_id = config.image_token_id
        self.vision_model = MergingTower._from_config(vision)
        self.connector = connector_class(config)
        self.text_model = LeanLlamaModel._from_config(config.text_config)

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if settings.changes_tower:
            encoder, mask = TileEncoder(self, settings), options.get("pixel_attention_mask")
            tiles = encoder.real_tiles(pixel_values, mask)
            if tiles is not None:
                return encoder.encode(tokens, visual, tiles)
            return encoder.without_savings(self.get_image_features(pixel_values, return_dict=True, **options))
        if not settings.needs_cues:
            return self.get_image_features(pixel_values, return_dict=True, **options)
        images = self.get_image_features(pixel_values, return_dict=True, **options | {"output_hidden_states": True})
        cues = token_cues(self, images.hidden_states[-2]).flatten(0, 1)
        return LeanImageOutput(**images, cues=[cues])

    def find_skipped(self, tokens: Tensor, visual: Tensor, shown: Tensor) -> Tensor:
        """A tile that is left out takes its delimiter and tag along. The separators of all other tiles stay."""
        skipped, hidden = np.zeros(visual.shape, dtype=bool), (visual & ~shown).cpu().numpy()
        for row, images in enumerate(read_layouts(tokens, visual, self.image_seq_len) if hidden.any() else ()):
            for image in images:
                for span in image.surplus([not hidden[row, start] for start in image.starts]):
                    skipped[row, span] = True
        return send(skipped, visual.device)

    def pruned_forward(self, *, use_cache: bool | None = None, **inputs: Any) -> LeanModelOutput:
        return super().pruned_forward(use_cache=self.config.use_cache if use_cache is None else use_cache, **inputs)
