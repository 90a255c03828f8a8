"""The interface that every family's vision encoder has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from math import isqrt
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...processors.grid_choice import OVERVIEW_ALONE, Grid
from ..batching import input_device
from ..graphs import Graphs
from .image_output import LeanImageOutput
from .retiling import joined
from .tower_settings import EncoderSettings

NO_TOKEN = -1
STOCK_ENCODER = EncoderSettings()


class Prompts(NamedTuple):
    tokens: Tensor  # the ids, or the embeddings
    placeholders: Tensor  # (batch, length)


@dataclass(frozen=True, eq=False)
class MediaInput:
    """One image, video or audio clip, or all of one kind in a batch, in the processor's own format."""

    kind: str
    pixels: Tensor
    options: Mapping[str, Any] = field(default_factory=dict)  # further keywords of `get_image_features`
    grid: Grid = OVERVIEW_ALONE  # of one SmolVLM image's tiles
    prompts: Prompts | None = None  # of a batch, since only they tell SmolVLM's grids
    graphs: Graphs | None = None  # as in `ResolvedPruning`

    def item(self, index: int, pixels: Tensor, **options: object) -> Self:
        """One of a batch. An option that is a tensor has an entry for each."""
        own = {name: one[index : index + 1] if isinstance(one, Tensor) else one for name, one in self.options.items()}
        return replace(self, pixels=pixels, options=own | options, prompts=None)

    def to(self, model: PreTrainedModel) -> Self:
        moved = BatchFeature({**self.options, "": self.pixels}).to(device=input_device(model), dtype=model.dtype)
        return replace(self, pixels=moved.pop(""), options=dict(moved))

    def digest(self) -> bytes:
        digest = sha256(repr((self.kind, self.grid)).encode())
        for name, value in {**self.options, "": self.pixels}.items():
            is_tensor = isinstance(value, Tensor)
            digest.update(repr((name, (value.shape, value.dtype) if is_tensor else value)).encode())
            digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy() if is_tensor else b"")
        return digest.digest()


class TokenMap(NamedTuple):
    """Which token covers each cell of an image or video. Without a `grid`, each tile is a whole frame."""

    cells: Tensor  # (tiles, rows, columns) of token indices, or `NO_TOKEN`. A grid's tiles come before its overview
    grid: Grid = OVERVIEW_ALONE

    def locate(self, tokens: int) -> tuple[tuple[int, int, int], Tensor, Tensor]:
        """The last three fields of `EncodedMedia`."""
        has_tiles = self.grid != OVERVIEW_ALONE
        views = [joined(self.cells[:-1, None], self.grid), self.cells[-1:]] if has_tiles else [self.cells]
        frames, boxes = torch.zeros(tokens + 1, dtype=torch.long), torch.full((tokens + 1, 4), torch.nan)
        for view in views:  # `NO_TOKEN` lands in the spare last entry
            owners, size = view.flatten() % (tokens + 1), torch.tensor(view.shape[:0:-1])
            positions = torch.ones_like(view).nonzero()
            frames[owners], corners = positions[:, 0], positions[:, 1:].flip(1)
            for part, edge, reduction in ((boxes[:, :2], corners, "amin"), (boxes[:, 2:], corners + 1, "amax")):
                part.scatter_reduce_(0, owners[:, None].expand(-1, 2), edge / size, reduction, include_self=False)
        count, rows, columns = views[0].shape
        return (count, rows, columns), frames[:-1], boxes[:-1]


class EncodedMedia(NamedTuple):
    """One encoded image or video."""

    output: LeanImageOutput  # as `mm_encoder_outputs` takes it
    grid: tuple[int, int, int]  # frames, rows and columns, at the finest resolution that was encoded
    frames: Tensor  # (tokens,)
    boxes: Tensor  # (tokens, 4): left, top, right and bottom, from 0 to 1. NaN for a token that shows nothing

    @property
    def features(self) -> Tensor:
        """(tokens, width)"""
        return self.output.per_token()["pooler_output"]


class VisionEncoder(PreTrainedModel):
    """The defaults fit a family with transformers' `get_image_features` and one square tile for each image."""

    def encode(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> EncodedMedia:
        """Encode one image or video, as `split_media` gives it."""
        output = self.encode_batch(media, settings)
        tokens = sum(self.token_counts([media], output))
        shown = None if output.shown is None else torch.cat(output.shown).cpu()
        return EncodedMedia(output, *self.token_map(media, tokens, shown).locate(tokens))

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        """Encode all of `media` at once, as `forward` does. The result keeps the fields of the stock encoder's."""
        options = {**media.options, **({"output_hidden_states": True} if settings.attention_stats else {})}
        output = self.complete(media.kind, self.run_encoder(replace(media, options=options)), media.options)
        if settings.attention_stats:
            output.attention_stats = self.attention_stats(media, output.hidden_states)
        return output

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None:
        """The `shown` of `encode_batch`'s images, (tokens,), from the pixels alone. None if all are."""
        return None

    def run_encoder(self, media: MediaInput) -> BaseModelOutputWithPooling:
        return getattr(self, f"get_{media.kind}_features")(media.pixels, return_dict=True, **media.options)

    def complete(self, kind: str, output: BaseModelOutputWithPooling, options: Mapping[str, Any]) -> LeanImageOutput:
        """Add what the stock `get_image_features` leaves out."""
        return LeanImageOutput(**output)

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor] | None:
        """`compute_attention_stats` for each token. VisionZip needs them."""
        return None

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        """A batch's images or videos, one by one."""
        return [media.item(index, pixels) for index, pixels in enumerate(media.pixels.split(1))]

    def are_encoded_together(self, items: Sequence[MediaInput], settings: EncoderSettings) -> bool:
        """Whether an item's features depend on the others. A selector chooses among all of a row's images."""
        return settings.selector is not None

    def token_counts(self, items: Sequence[MediaInput], output: LeanImageOutput) -> list[int]:
        """How many of the output's tokens belong to each item."""
        return [part.shape[:-1].numel() for part in output.pooler_output]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        """For one image or video. With `shown`, of the tiles that were encoded, and not of the processor's."""
        side = isqrt(tokens)
        return TokenMap(torch.arange(tokens - side**2, tokens).view(1, side, side))  # a class token comes first

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        """The tiles of an image's `token_map`: (tiles, 3, height, width)."""
        return media.pixels.flatten(0, -4)
