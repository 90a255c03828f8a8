"""What Idefics3 and SmolVLM2 share: a vision encoder that saves work on an image's tiles, and a pruning Llama."""

from collections.abc import Sequence
from math import isqrt, prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..batching import send
from ..common.modeling_pruned import LeanModelOutput, PrunedBackbone
from ..llama.modeling_llama import LeanLlamaModel
from ..vision.image_output import LeanImageOutput, require_matching_images
from ..vision.retiling import Grid, retile
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import STOCK_ENCODER, MediaInput, TokenMap
from .merging_tower import MergingTower
from .tile_encoding import TileEncoder
from .tile_layout import read_layouts, tile_indices


class TiledBackbone(PrunedBackbone):
    image_options = ("pixel_attention_mask",)
    connector_class: ClassVar[type]

    def __init__(self, config: PreTrainedConfig) -> None:
        self.init_config(config)
        config = self.config
        vision = config.vision_config
        self.padding_idx, self.vocab_size = config.text_config.pad_token_id, config.text_config.vocab_size
        self.image_seq_len = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2
        self.image_token_id = config.image_token_id
        self.vision_model = MergingTower._from_config(vision)
        self.connector = self.connector_class(config)
        self.text_model = LeanLlamaModel._from_config(config.text_config)
        self.post_init()

    def _tile_encoder(self, settings: EncoderSettings) -> TileEncoder:
        depth = self.config.text_config.num_hidden_layers
        return TileEncoder(self.vision_model, self.connector, settings, self.image_seq_len, depth)

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        if settings.tower is None:
            return super().encode_batch(media, settings)
        encoder = self._tile_encoder(settings)
        if (rows := encoder.real_tiles(media.pixels, media.options.get("pixel_attention_mask"))) is None:
            return encoder.without_savings(super().encode_batch(media, settings))
        return encoder.encode(torch.cat(rows), _grids(media, [*map(len, rows)], self.image_seq_len))

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        return [self._tile_encoder(STOCK_ENCODER).attention_stats(hidden_states[-2]).flatten(0, 1)]

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        """SmolVLM2's processor gives a video's frames as images."""
        real, mask = media.pixels.flatten(2).any(2).bool(), media.options.get("pixel_attention_mask")
        per_tile = (media.pixels.shape[-1] // self.config.vision_config.patch_size // self.config.scale_factor) ** 2
        grids = [grid for row in _grids(media, real.sum(1).tolist(), per_tile) for grid in row]
        sizes = [prod(grid) + 1 for grid in grids]
        masks = [None] * len(sizes) if mask is None else mask[None, real.to(mask.device)].split(sizes, 1)
        items = zip(media.pixels[None, real].split(sizes, 1), masks, grids, strict=True)
        return [MediaInput("image", tiles, {"pixel_attention_mask": own}, grid) for tiles, own, grid in items]

    def token_counts(self, items: Sequence[MediaInput], output: LeanImageOutput) -> list[int]:
        tiles = [item.pixels.shape[1] for item in items]
        per_tile = sum(super().token_counts(items, output)) // sum(tiles)
        return [count * per_tile for count in tiles]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        tiles, grid = media.pixels.shape[1], media.grid
        if shown is not None and tiles > 1:
            is_shown = shown.view(tiles, -1)[:-1, 0].view(grid)
            grid = int(is_shown[:, 0].sum()), int(is_shown[0].sum())
        cells = torch.arange(tokens).view(tiles, isqrt(tokens // tiles), -1)
        return TokenMap(cells[tile_indices(media.grid, grid)], grid)

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        return retile(media.pixels[0], media.grid, settings.tower or TowerSettings()).tiles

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


def _grids(media: MediaInput, tiles_per_row: Sequence[int], per_tile: int) -> list[list[Grid]]:
    """The grid of each image in each row."""
    if media.prompts is None:
        return [[media.grid]]
    sizes = [torch.empty(tiles * per_tile, 0, device="cpu") for tiles in tiles_per_row]
    require_matching_images(media.prompts.placeholders, sizes)
    return [[image.grid for image in row] for row in read_layouts(*media.prompts, per_tile)]
