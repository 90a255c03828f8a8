"""What Idefics3 and SmolVLM2 share: a vision encoder that saves work on an image's tiles, and a pruning Llama."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...processors.grid_choice import NOT_CHOSEN, OVERVIEW_ALONE, checksum
from ..batching import concatenated, send
from ..common.modeling_pruned import LeanModelOutput, PrunedBackbone
from ..decoder.modeling_llama import LeanLlamaModel
from ..graphs import UNCOMPILED, Graphs
from ..vision.image_output import LeanImageOutput, MediaMismatchError, require_matching_images
from ..vision.retiling import cut_into, joined
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import STOCK_ENCODER, MediaInput, TokenMap
from .merging_tower import MergingTower
from .tile_encoding import TileEncoder, retiled
from .tile_grids import ImageTiles
from .tile_layout import read_layouts, tile_indices

OTHER_SETTINGS = (
    "The processor left out tiles by other settings than this call's, so the model sees a smaller image. "
    "For all tiles, set processor.tower = None."
)


class TiledBackbone(PrunedBackbone):
    image_options = ("pixel_attention_mask", "tile_grids")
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

    def _tile_encoder(self, settings: EncoderSettings, graphs: Graphs | None = None) -> TileEncoder:
        depth = self.config.text_config.num_hidden_layers
        return TileEncoder(self.vision_model, self.connector, settings, self.image_seq_len, depth, graphs or UNCOMPILED)

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        media = _without_other_choices(media, settings.tower)
        if settings.tower is None:
            return super().encode_batch(media, settings)
        encoder = self._tile_encoder(settings, media.graphs)
        if (rows := encoder.real_tiles(media.pixels, media.options.get("pixel_attention_mask"))) is None:
            return encoder.without_savings(super().encode_batch(media, settings))
        return encoder.encode(concatenated(rows), _layouts(media, [*map(len, rows)], self.image_seq_len))

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None:
        media, encoder = _without_other_choices(media, settings.tower), self._tile_encoder(settings)
        if not settings.tower or not (
            rows := encoder.real_tiles(media.pixels, media.options.get("pixel_attention_mask"))
        ):
            return None
        return encoder.shown(concatenated(rows), _layouts(media, [*map(len, rows)], self.image_seq_len))

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        options = {name: value for name, value in media.options.items() if name != "tile_grids"}
        return super().run_encoder(replace(media, options=options))

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        return [self._tile_encoder(STOCK_ENCODER).attention_stats(hidden_states[-2]).flatten(0, 1)]

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        """SmolVLM2's processor gives a video's frames as images."""
        real, mask = media.pixels.flatten(2).any(2).bool(), media.options.get("pixel_attention_mask")
        per_tile = (media.pixels.shape[-1] // self.config.vision_config.patch_size // self.config.scale_factor) ** 2
        layouts = [image for row in _layouts(media, real.sum(1).tolist(), per_tile) for image in row]
        sizes = [image.given for image in layouts]
        masks = [None] * len(sizes) if mask is None else mask.bool()[None, real.to(mask.device)].split(sizes, 1)
        entries = [image.choice and torch.tensor([[image.entry]]) for image in layouts]
        options = [dict(zip(self.image_options, own, strict=True)) for own in zip(masks, entries, strict=True)]
        items = zip(media.pixels[None, real].split(sizes, 1), options, layouts, strict=True)
        return [MediaInput("image", tiles, own, image.grid) for tiles, own, image in items]

    def are_encoded_together(self, items: Sequence[MediaInput], settings: EncoderSettings) -> bool:
        has_frames = sum(item.grid == OVERVIEW_ALONE for item in items) > 1
        reuses = settings.tower is not None and settings.tower.reuses
        return (has_frames and reuses) or super().are_encoded_together(items, settings)

    def token_counts(self, items: Sequence[MediaInput], output: LeanImageOutput) -> list[int]:
        tiles = [prod(item.grid) + 1 for item in items]
        per_tile = sum(super().token_counts(items, output)) // sum(tiles)
        return [count * per_tile for count in tiles]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        tiles, grid = prod(media.grid) + 1, media.grid
        if shown is not None and tiles > 1:
            is_shown = shown.view(tiles, -1)[:-1, 0].view(grid)
            grid = int(is_shown[:, 0].sum()), int(is_shown[0].sum())
        cells = torch.arange(tokens).view(tiles, isqrt(tokens // tiles), -1)
        return TokenMap(cells[tile_indices(media.grid, grid)], grid)

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        """Without `tower` savings they are those of the prompt's grid, enlarged if the processor has made fewer."""
        ((layout,),) = _layouts(media, [media.pixels.shape[1]], self.image_seq_len)
        (image,) = retiled([media.pixels[0]], [layout], settings.tower or TowerSettings())
        if settings.tower is not None or not layout.omitted:
            return image.tiles
        whole = image.tiles[0] if image.grid == OVERVIEW_ALONE else joined(image.tiles[:-1], image.grid)
        return torch.cat([cut_into(whole[None], layout.grid, media.pixels.shape[-1])[0], image.tiles[-1:]])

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


def _without_other_choices(media: MediaInput, tower: TowerSettings | None) -> MediaInput:
    """Tiles that the processor chose by other settings pass for those of a smaller image."""
    chosen = media.options.get("tile_grids")
    if chosen is None or {*chosen[..., -1].flatten().tolist()} <= {0, checksum(tower)}:
        return media
    warnings.warn(OTHER_SETTINGS, stacklevel=2)
    return replace(media, options={**media.options, "tile_grids": None})


def _layouts(media: MediaInput, tiles_per_row: Sequence[int], per_tile: int) -> list[list[ImageTiles]]:
    """The images of each row."""
    entries = None if (chosen := media.options.get("tile_grids")) is None else chosen.tolist()
    if media.prompts is None:
        return [[ImageTiles(media.grid, entries[0][0] if entries else NOT_CHOSEN)]]
    prompts = media.prompts

    def require_tiles(counts: Iterable[int]) -> None:
        require_matching_images(prompts.placeholders, [torch.empty(one * per_tile, 0, device="cpu") for one in counts])

    if entries is None:
        require_tiles(tiles_per_row)
        return [[ImageTiles(image.grid) for image in row] for row in read_layouts(*prompts, per_tile)]
    pairs = zip(read_layouts(*prompts, per_tile), entries, strict=False)
    rows = [[ImageTiles(image.grid, entry) for image, entry in zip(*pair, strict=False)] for pair in pairs]
    require_tiles(
        tiles + sum(max(one.omitted, 0) for one in row) for tiles, row in zip(tiles_per_row, rows, strict=False)
    )
    if [sum(image.given for image in row) for row in rows] != [*tiles_per_row]:
        raise MediaMismatchError("tile_grids does not fit the tiles. Make all inputs with one call of the processor.")
    return rows
