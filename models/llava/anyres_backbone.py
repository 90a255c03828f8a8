"""What LLaVA-NeXT and OneVision share: an image is an overview and a grid of tiles, in which work can be saved."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from ...utils.checks import InputError
from ..common.stock_likeness import NewlineStaysInMemory, in_memory
from ..vision.attention_stats import NEWLINE, OVERVIEW, ProjectorInputs
from ..vision.group_layers import build_group_layers, has_group_layers
from ..vision.image_output import LeanImageOutput, in_place_of, shown_in_place
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import NO_TOKEN, STOCK_ENCODER, MediaInput, TokenMap
from .anyres_encoding import encode_tiles, find_padding, grid_for, retile_anyres, size_of, smaller_sizes, with_size
from .llava_backbone import LlavaBackbone


class AnyResBackbone(NewlineStaysInMemory, LlavaBackbone):
    """A family adds `pack`, and for video `pack_video`."""

    def build(self, config: PreTrainedConfig, projector_class: type) -> None:
        super().build(config, projector_class)
        if has_group_layers(self.config.vision_config):
            build_group_layers(self.vision_tower)
        width, self.vocab_size = config.text_config.hidden_size, config.text_config.vocab_size
        self.image_newline = nn.Parameter(torch.randn(width, dtype=self.dtype) * width**-0.5)

    def pack(self, images: Sequence[Tensor], newline: Tensor, media: MediaInput) -> list[Tensor]:
        """Lay out any values (tiles, patches, size) of each image as the stock model lays out its features."""
        raise NotImplementedError

    def pack_video(self, frames: Tensor, newline: Tensor) -> Tensor:
        """The same for one video's (frames, patches, size)."""
        raise NotImplementedError

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        if settings.tower is None:
            return super().encode_batch(media, settings)
        _require_sizes(media)
        with in_memory(self):
            items = [
                self._encode_item(one, settings.tower, settings.attention_stats) for one in self.split_media(media)
            ]
        return LeanImageOutput.concatenate(items)

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None:
        if settings.tower is None:
            return None
        pairs = ((one, retile_anyres(one, self.config, settings.tower)) for one in self.split_media(media))
        return torch.cat([shown_in_place(*map(self._token_count, pair)) for pair in pairs])

    def _encode_item(self, given: MediaInput, tower: TowerSettings, with_stats: bool) -> LeanImageOutput:
        is_image, source = given.kind == "image", self.option("vision_feature_layer", given)
        media = retile_anyres(given, self.config, tower) if is_image else given
        count = self.config.vision_config.num_hidden_layers + 1
        depths = [index % count for index in ([source] if isinstance(source, int) else source)]
        padding = find_padding(media, self.config) if is_image else None
        wanted = {*depths, max(max(depths) - 1, 0)}
        states, work = encode_tiles(self.vision_tower, media.pixels[0], padding, wanted, tower, given.graphs)
        first = int(self.option("vision_feature_select_strategy", media) == "default")
        selected = torch.cat([states[depth].to(work.device) for depth in depths], dim=2)
        fields = {"pooler_output": self._packed(self.project(selected[:, first:]), self.image_newline, media)}
        fields["patch_work"] = self._packed(work[:, first:, None], work.new_ones(1), media)
        if with_stats:
            hidden_states = [states.get(depth, work[:0]) for depth in range(count)]  # the others are not read
            (fields["attention_stats"],) = self.attention_stats(media, hidden_states)
            if self.drops_class_token(media):
                (fields["projector_inputs"],) = self.projector_inputs(media, selected)
        return in_place_of(self._token_count(given), fields)

    def _packed(self, values: Tensor, newline: Tensor, media: MediaInput) -> Tensor:
        return self.pack([values], newline, media)[0] if media.kind == "image" else self.pack_video(values, newline)

    def _token_count(self, media: MediaInput) -> int:
        vision = self.config.vision_config
        first = self.option("vision_feature_select_strategy", media) == "default"
        patches = (vision.image_size // vision.patch_size) ** 2 + self.has_class_token - first
        blank = torch.zeros(media.pixels.shape[1], patches, 1, device="cpu")
        return len(self._packed(blank, blank[0, 0], media))

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        _require_sizes(media)
        with in_memory(self):  # `generate` encodes before `forward`
            return super().run_encoder(media)

    def tile_counts(self, media: MediaInput) -> list[int]:
        if media.pixels.shape[:-3] == (1, 1):  # one image, of which only the overview is left
            return [1]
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
        if shown is not None and not shown.all():
            media, indices = self._smaller_with(media, int(shown.sum())), indices[shown]
        side = vision.image_size // vision.patch_size
        overview = indices[: side**2].view(1, side, side)
        if self.tile_counts(media) == [1]:
            return TokenMap(overview)
        grid = grid_for(size_of(media), self.config)
        ys, xs = (torch.arange(side * count).float() for count in grid)
        by_tile = _as_tiles(torch.cartesian_prod(ys, xs).view(len(ys), len(xs), 2), side).flatten(1, 2)
        (packed,) = self.pack([torch.cat([by_tile[:1], by_tile])], torch.full((2,), -1.0), media)
        per_line = int((packed[side**2 :, 0] < 0).nonzero()[0]) + 1
        centres, lines = (part[side**2 :].unflatten(0, (-1, per_line))[:, :-1] for part in (packed, indices))
        (rows, in_rows), (across, in_columns) = _nearest(ys, centres[:, 0, 0]), _nearest(xs, centres[0, :, 1])
        owners = lines[rows][:, across].where(in_rows[:, None] & in_columns, NO_TOKEN)
        return TokenMap(torch.cat([_as_tiles(owners, side), overview]), grid)

    def _smaller_with(self, image: MediaInput, tokens: int) -> MediaInput:
        """The smaller image that has this many tokens. Its pixels mean nothing."""
        for size in smaller_sizes(size_of(image), self.config):
            rows, columns = grid_for(size, self.config)
            if self._token_count(smaller := with_size(image, size, image.pixels[0, : 1 + rows * columns])) == tokens:
                return smaller
        return with_size(image, None, image.pixels[0, :1])

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        media = media if settings.tower is None else retile_anyres(media, self.config, settings.tower)
        return media.pixels[0].roll(-1, 0)  # the overview goes last


def _require_sizes(media: MediaInput) -> None:
    if media.kind == "image" and media.options.get("image_sizes") is None:
        raise InputError("pixel_values need the processor's image_sizes. Pass both.")


def _as_tiles(cells: Tensor, side: int) -> Tensor:
    """(rows * side, columns * side, ...) as (rows * columns, side, side, ...)."""
    return cells.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(0, 1)


def _nearest(cells: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis: each cell's nearest token, and whether that covers it."""
    distance, nearest = (cells[:, None] - tokens).abs().min(1)
    return nearest, distance <= (tokens.diff().max() if len(tokens) > 1 else 1) / 2 + 1e-3
