"""What the Qwen-VL backbones share: images and videos come with a grid, from which their tokens get mRoPE positions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...utils.checks import InputError
from ..batching import beside_position_embeddings
from ..common.modeling_pruned import ModelInputs, PrunedBackbone
from ..decoder.batch_layout import is_mrope, mrope_offsets_of
from ..pruning.settings import ResolvedPruning
from ..vision.attention_stats import qwen_attention_stats
from ..vision.image_output import EncoderOutputs, LeanImageOutput, Masks, shown_in_place
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import NO_TOKEN, STOCK_ENCODER, MediaInput, TokenMap
from .cell_encoding import choose_cells, encode_cells
from .downscaling import all_smaller_cells, as_picture, cells_of, downscaled, in_place, smaller_cells


class QwenVLBackbone(PrunedBackbone):
    get_vision_position_ids: Callable[..., Tensor]
    kinds = ("image", "video")
    image_options = ("image_grid_thw",)
    video_options: ClassVar[tuple[str, ...]] = ("video_grid_thw",)
    unread_inputs = ("mm_token_type_ids",)
    encoder_class: ClassVar[type[PreTrainedModel]]
    decoder_class: ClassVar[type[PreTrainedModel]]

    def __init__(self, config: PreTrainedConfig) -> None:
        self.init_config(config)
        self.visual = self.encoder_class._from_config(self.config.vision_config)
        self.language_model = self.decoder_class._from_config(self.config.text_config)
        self.rope_deltas = None  # never set: the cache's metadata holds them
        self.post_init()

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        if settings.tower is None:
            return super().encode_batch(media, settings)
        if settings.tower.tiles and media.kind == "image":
            return self._encode_downscaled(media, settings, settings.tower)
        output = encode_cells(self.visual, media.pixels, _grids(media), media.kind == "video", settings)
        return self.complete(media.kind, output, media.options)

    def _encode_downscaled(self, media: MediaInput, settings: EncoderSettings, tower: TowerSettings) -> LeanImageOutput:
        vision, whole, outputs = self.visual.config, settings._replace(tower=replace(tower, tiles=None)), []
        for image in self.split_media(media):
            smaller = self.encode_batch(downscaled(vision, image, tower.tiles or 1), whole)
            outputs.append(in_place(prod(cells_of(vision, image)), smaller))
        return LeanImageOutput.concatenate(outputs)

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None:
        if settings.tower is None:
            return None
        if tiles := settings.tower.tiles:
            cells = [cells_of(self.visual.config, image) for image in self.split_media(media)]
            counts = [(prod(own), prod(smaller_cells(self.visual.config, own, tiles))) for own in cells]
            return torch.cat([shown_in_place(*pair) for pair in counts])
        return torch.from_numpy(
            choose_cells(self.visual.config, media.pixels, _grids(media), False, settings.tower).sources >= 0
        )

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        wanted = {name: value for name, value in media.options.items() if name.startswith("output_")}
        grids = beside_position_embeddings(_grids(media), self.visual)
        return super().run_encoder(replace(media, options=wanted | {f"{media.kind}_grid_thw": grids}))

    def complete(self, kind: str, output: BaseModelOutputWithPooling, options: Mapping[str, Any]) -> LeanImageOutput:
        """Add the tokens' mRoPE offsets, and concatenate Qwen3-VL's deepstack features to the first layer's."""
        fields = dict(output)
        by_layer = fields["pooler_output"], *(fields.pop("deepstack_features", None) or ())
        if len(by_layer) > 1:
            by_image = zip(*by_layer, strict=True)
            fields["pooler_output"] = [torch.cat([one.to(own[0].device) for one in own], dim=1) for own in by_image]
        if (grids := options.get(f"{kind}_grid_thw")) is not None and "mrope_offsets" not in fields:
            seconds = options.get("second_per_grid_ts")
            offsets = self.video_offsets(grids, seconds) if kind == "video" else map(self.offsets, grids)
            fields["mrope_offsets"] = [*offsets]
        return LeanImageOutput(**fields)

    def offsets(self, grid: Tensor, time_step: float | Tensor = 1) -> Tensor:
        merge = self.config.vision_config.spatial_merge_size
        return mrope_offsets_of(self.get_vision_position_ids(0, grid, 1, merge, time_step, device=grid.device))

    def video_offsets(self, grids: Tensor, seconds: Iterable[float | Tensor] | None) -> list[Tensor]:
        """By default, text stands between the frames, and each is placed like an image."""
        return [*map(self.offsets, _frames(grids))]

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        frames = _frames(_grids(media))
        inputs = hidden_states[-2].split(frames.prod(1).tolist())
        return [qwen_attention_stats(self.visual, *frame) for frame in zip(inputs, frames[:, None], strict=True)]

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        if (seconds := media.options.get("second_per_grid_ts")) is not None and not isinstance(seconds, Tensor):
            media = replace(media, options={**media.options, "second_per_grid_ts": torch.tensor(seconds)})
        return [media.item(*pair) for pair in enumerate(media.pixels.split(_grids(media).prod(1).tolist()))]

    def token_counts(self, items: Sequence[MediaInput], output: LeanImageOutput) -> list[int]:
        return [len(item.pixels) // self.config.vision_config.spatial_merge_size**2 for item in items]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        frames, rows, _ = _grids(media)[0].tolist()
        if shown is not None and media.kind == "image":
            for smaller in all_smaller_cells(self.visual.config, cells_of(self.visual.config, media)):
                if torch.equal(shown, shown_in_place(tokens, prod(smaller))):
                    return TokenMap(torch.arange(tokens)[shown].view(1, *smaller))
        cells = torch.arange(tokens) if shown is None else torch.arange(tokens).where(shown, NO_TOKEN)
        return TokenMap(cells.view(frames, rows // self.config.vision_config.spatial_merge_size, -1))

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        tiles = settings.tower and settings.tower.tiles
        return as_picture(self.visual.config, downscaled(self.visual.config, media, tiles) if tiles else media)

    def take_media(
        self, inputs: ModelInputs, tokens: Tensor, masks: Masks, pruning: ResolvedPruning, **wanted: object
    ) -> EncoderOutputs:
        media = super().take_media(inputs, tokens, masks, pruning, **wanted)
        if not all("mrope_offsets" in own for own in media.values()) and not is_mrope(inputs.get("position_ids")):
            raise InputError(
                "These mm_encoder_outputs do not say where their tokens lie. "
                "Pass image_grid_thw or video_grid_thw beside them."
            )
        return media


def _grids(media: MediaInput) -> Tensor:
    if (grids := media.options.get(f"{media.kind}_grid_thw")) is None:
        raise InputError(f"The {media.kind}s' pixels need the processor's {media.kind}_grid_thw. Pass both.")
    return grids


def _frames(grids: Tensor) -> Tensor:
    """A grid for each frame."""
    return grids.repeat_interleave(grids[:, 0], dim=0).index_fill(1, grids.new_zeros(1), 1)
