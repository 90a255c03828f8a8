"""What the LLaVA families share: a projector on a chosen layer of the vision encoder, and three language models."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, image_size_to_num_patches

from ..common.modeling_pruned import PrunedBackbone
from ..common.stock_likeness import NewlineStaysInMemory, in_memory
from ..llama.modeling_llama import lean_decoder
from ..vision.attention_stats import NEWLINE, OVERVIEW, ProjectorInputs, compute_attention_stats
from ..vision.image_output import LeanImageOutput
from ..vision.tower_settings import EncoderSettings
from ..vision.vision_encoder import NO_TOKEN, STOCK_ENCODER, MediaInput, TokenMap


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
        lacks_class_token = self.option("vision_feature_select_strategy", media) == "default" and self.has_class_token
        if settings.attention_stats and lacks_class_token and media.kind == "image":
            source = self.option("vision_feature_layer", media)
            layers = [output.hidden_states[index] for index in ([source] if isinstance(source, int) else source)]
            output.projector_inputs = self.projector_inputs(media, torch.cat(layers, dim=2))
        return output

    @property
    def has_class_token(self) -> bool:
        return hasattr(self.vision_tower.embeddings, "class_embedding")

    def projector_inputs(self, media: MediaInput, states: Tensor) -> list[Tensor]:
        return [*ProjectorInputs.packed(states, states.new_full(states.shape[:1], OVERVIEW))]

    def project(self, states: Tensor) -> Tensor:
        return self.multi_modal_projector(states)


class AnyResBackbone(NewlineStaysInMemory, LlavaBackbone):
    """An image is an overview and a grid of tiles. A family adds `pack`."""

    def build(self, config: PreTrainedConfig, projector_class: type) -> None:
        super().build(config, projector_class)
        width, self.vocab_size = config.text_config.hidden_size, config.text_config.vocab_size
        self.image_newline = nn.Parameter(torch.randn(width, dtype=self.dtype) * width**-0.5)

    def pack(self, images: Sequence[Tensor], newline: Tensor, media: MediaInput) -> list[Tensor]:
        """Lay out any values (tiles, patches, size) of each image as the stock model lays out its features."""
        raise NotImplementedError

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        if media.kind == "image" and media.options.get("image_sizes") is None:
            raise ValueError("pixel_values need the processor's image_sizes. Pass both.")
        with in_memory(self):  # `generate` encodes before `forward`
            return super().run_encoder(media)

    def tile_counts(self, media: MediaInput) -> list[int]:
        grids, edge = self.config.image_grid_pinpoints, self.config.vision_config.image_size
        return [image_size_to_num_patches(size, grids, edge) for size in media.options["image_sizes"]]

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        stats = self.tile_stats(media, hidden_states)
        return self.pack(stats.split(self.tile_counts(media)), stats.new_zeros(stats.shape[-1]), media)

    def projector_inputs(self, media: MediaInput, states: Tensor) -> list[Tensor]:
        counts = self.tile_counts(media)
        values = ProjectorInputs.packed(states, torch.cat([OVERVIEW + torch.arange(count) for count in counts]))
        return self.pack(values.split(counts), values.new_full(values.shape[-1:], NEWLINE), media)

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        counts = self.tile_counts(media)
        images = media.pixels.split(counts) if media.pixels.ndim == 4 else media.pixels
        return [media.item(index, images[index][None, :count]) for index, count in enumerate(counts)]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        """Each cell's coordinates are packed like the features, which cuts the padding and may shrink the grid."""
        vision, indices = self.config.vision_config, torch.arange(tokens)
        side, size = vision.image_size // vision.patch_size, media.options["image_sizes"][0].cpu()
        overview = indices[: side**2].view(1, side, side)
        if self.tile_counts(media) == [1]:
            return TokenMap(overview)
        grid = get_anyres_image_grid_shape(size, self.config.image_grid_pinpoints, vision.image_size)
        ys, xs = (torch.arange(side * count).float() for count in grid)
        by_tile = _as_tiles(torch.cartesian_prod(ys, xs).view(len(ys), len(xs), 2), side).flatten(1, 2)
        (packed,) = self.pack([torch.cat([by_tile[:1], by_tile])], torch.full((2,), -1.0), media)
        per_line = int((packed[side**2 :, 0] < 0).nonzero()[0]) + 1
        centres, lines = (part[side**2 :].unflatten(0, (-1, per_line))[:, :-1] for part in (packed, indices))
        (rows, in_rows), (across, in_columns) = _nearest(ys, centres[:, 0, 0]), _nearest(xs, centres[0, :, 1])
        owners = lines[rows][:, across].where(in_rows[:, None] & in_columns, NO_TOKEN)
        return TokenMap(torch.cat([_as_tiles(owners, side), overview]), grid)

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        return media.pixels[0].roll(-1, 0)  # the overview goes last


def _as_tiles(cells: Tensor, side: int) -> Tensor:
    """(rows * side, columns * side, ...) as (rows * columns, side, side, ...)."""
    return cells.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(0, 1)


def _nearest(cells: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis: each cell's nearest token, and whether that covers it."""
    distance, nearest = (cells[:, None] - tokens).abs().min(1)
    return nearest, distance <= (tokens.diff().max() if len(tokens) > 1 else 1) / 2 + 1e-3
