"""A vision encoder's output, and how it is matched with the prompt's placeholder tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...utils.checks import InputError
from ..batching import send

PER_TOKEN = ("pooler_output", "shown", "patch_work", "attention_stats", "mrope_offsets", "projector_inputs")


class MediaMismatchError(InputError):
    """The placeholders are not those that the media need."""


@dataclass
class LeanImageOutput(BaseModelOutputWithPooling):
    """Like `pooler_output`, each added field is a list of tensors that together have an entry for every image token.

    Qwen3-VL's deepstack features are concatenated to the first layer's in `pooler_output`.
    """

    shown: list[Tensor] | None = None  # (tokens,), false where the token was left out
    patch_work: list[Tensor] | None = None  # (tokens, patches per token), as in `RowReport`
    attention_stats: list[Tensor] | None = None  # (tokens, 1 + key size), from `compute_attention_stats`
    mrope_offsets: list[Tensor] | None = None  # (tokens, 4), from `mrope_offsets_of`
    projector_inputs: list[Tensor] | None = None  # (tokens, size), from `ProjectorInputs.packed`

    def per_token(self) -> dict[str, Tensor]:
        """Each of the `PER_TOKEN` fields that is set, as one tensor (tokens, ...)."""
        fields = {**self, "pooler_output": [part.flatten(0, -2) for part in self.pooler_output]}
        return {name: torch.cat([*fields[name]]) for name in PER_TOKEN if name in fields}

    @classmethod
    def concatenate(cls, outputs: Sequence["LeanImageOutput"]) -> Self:
        """The `PER_TOKEN` fields that all have."""
        names = [name for name in PER_TOKEN if all(name in output for output in outputs)]
        return cls(**{name: [part for output in outputs for part in output[name]] for name in names})


def in_place_of(tokens: int, fields: Mapping[str, Tensor]) -> LeanImageOutput:
    """One image's fields, for a prompt with room for more `tokens`. The last is used, since it may end the prompt."""
    first = next(iter(fields.values()))
    spare, fields = tokens - len(first), {**fields, "shown": first.new_ones(len(first), dtype=torch.bool)}
    placed = {name: [own[:-1], own.new_zeros(spare, *own.shape[1:]), own[-1:]] for name, own in fields.items()}
    return LeanImageOutput(**{name: [torch.cat(parts)] for name, parts in placed.items()})


def shown_in_place(tokens: int, shown: int) -> Tensor:
    """The `shown` that `in_place_of` gives."""
    columns = torch.arange(tokens, device="cpu")
    return (columns < shown - 1) | (columns == tokens - 1)


Masks = Mapping[str, Tensor]  # for each kind of media, its placeholders: (batch, length)
EncoderOutputs = Mapping[str, LeanImageOutput]  # as `mm_encoder_outputs`


def features_for_tokens(visual: Tensor, features: Sequence[Tensor], kind: str = "image") -> Tensor:
    """The images' features, one row for each image token of the batch, in reading order."""
    require_matching_images(visual, features, kind)
    return torch.cat([part.flatten(0, -2) for part in features])


def require_matching_images(visual: Tensor, features: Sequence[Tensor], kind: str = "image") -> None:
    """Every image token needs a feature, and no image may straddle two rows."""
    tokens = visual.sum(1).tolist()
    sizes = [part.shape[:-1].numel() for part in features]
    if sum(tokens) != sum(sizes) or not {*accumulate(tokens)} <= {0, *accumulate(sizes)}:
        media = "clips" if kind == "audio" else f"{kind}s"
        raise MediaMismatchError(
            f"{kind.title()} tokens and {media} do not match: the rows hold {tokens} {kind} tokens, and the {media} "
            f"give {sizes or 'no'} features. Make text and {media} with one call of the model's processor, do not "
            f"truncate them, and on a used cache pass only the new {media}."
        )


def by_row(visual: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Regroup one of the per-token fields so that each row of the batch has one tensor."""
    return torch.cat([*parts]).split(visual.sum(1).tolist())


def in_columns(visual: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """One of the per-token fields as (batch, length, ...), with zeros for the text."""
    values = torch.cat([*parts])
    values = values if visual.is_cpu else values.to(visual.device)
    return _put(values.new_zeros(*visual.shape, *values.shape[1:]), visual, values)


def _put(table: Tensor, visual: Tensor, values: Tensor) -> Tensor:
    """`table` (batch, length, ...) with `values` where `visual` is. That may be on the host, and then nothing waits."""
    if visual.device == table.device:
        return table.masked_scatter(visual.view(*visual.shape, *[1] * (table.ndim - 2)), values)
    columns = send(np.flatnonzero(visual.cpu().numpy()), table.device)
    return table.flatten(0, 1).index_copy(0, columns, values).view_as(table)


def any_of(masks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.logical_or, masks)


def field_in_columns(name: str, masks: Masks, media: EncoderOutputs) -> Tensor | None:
    """`in_columns` over all kinds of media, zero-padded to the widest. None unless each has the field."""
    if not media or not all(encoded.get(name) for encoded in media.values()):
        return None
    parts = [in_columns(masks[kind], encoded[name]) for kind, encoded in media.items()]
    width = max(part.shape[-1] for part in parts)
    return reduce(torch.add, (x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])) for x in parts))


def with_features(embeddings: Tensor, masks: Masks, media: EncoderOutputs) -> tuple[Tensor, Tensor | None]:
    """The embeddings with the media's features in place of their placeholders, and the deepstack features."""
    size, deepstack = embeddings.shape[-1], None
    for kind, encoded in media.items():
        features = features_for_tokens(masks[kind], encoded.pooler_output, kind).to(embeddings)
        embeddings = _put(embeddings, masks[kind], features[:, :size])
        if features.shape[1] > size:
            own = in_columns(masks[kind], [features[:, size:]])
            deepstack = own if deepstack is None else deepstack + own
    return embeddings, deepstack


def repeat_rows(visual: Tensor, images: LeanImageOutput, times: int, kind: str = "image") -> LeanImageOutput:
    """The encoded images of a batch in which each row stands `times` times."""
    fields = {**images, "pooler_output": [features_for_tokens(visual, images.pooler_output, kind)]}
    for name in fields.keys() & PER_TOKEN:
        fields[name] = [part for part in by_row(visual, fields[name]) for _ in range(times)]
    return LeanImageOutput(**fields)
