"""What the tower hands to the language model, and how it is matched with the image tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

PER_TOKEN = ("pooler_output", "shown", "patch_work", "cues", "places")


class MediaMismatchError(ValueError):
    """The placeholders are not those that the media need."""


@dataclass
class LeanImageOutput(BaseModelOutputWithPooling):
    """Like `pooler_output`, each added field is a list of tensors that together have an entry for every image token.

    If later layers of the language model get features too, they stand beside the first layer's in `pooler_output`.
    """

    shown: list[Tensor] | None = None  # (tokens,), false where the token's tile was left out
    patch_work: list[Tensor] | None = None  # (tokens, patches per token), as in `RowReport`
    cues: list[Tensor] | None = None  # (tokens, 1 + key size), from `tower_cues`
    places: list[Tensor] | None = None  # (tokens, 4), from `token_places`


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
    values = torch.cat([*parts]).to(visual.device)
    return values.new_zeros(*visual.shape, *values.shape[1:]).index_put_((visual,), values)


def any_of(marks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.logical_or, marks)


def field_in_columns(name: str, marks: Mapping[str, Tensor], media: Mapping[str, Any]) -> Tensor | None:
    """`in_columns` over all kinds of media. None unless each has the field."""
    if not media or not all(encoded.get(name) for encoded in media.values()):
        return None
    return reduce(torch.add, (in_columns(marks[kind], encoded[name]) for kind, encoded in media.items()))


def with_features(
    embeddings: Tensor, marks: Mapping[str, Tensor], media: Mapping[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The embeddings with the media's features over their tokens, and what the features hold beyond that width."""
    size, later = embeddings.shape[-1], None
    for kind, encoded in media.items():
        features = features_for_tokens(marks[kind], encoded.pooler_output, kind).to(embeddings)
        embeddings = embeddings.masked_scatter(marks[kind][..., None], features[:, :size])
        if features.shape[1] > size:
            own = in_columns(marks[kind], [features[:, size:]])
            later = own if later is None else later + own
    return embeddings, later


def repeat_rows(visual: Tensor, images: Any, times: int, kind: str = "image") -> Any:
    """The encoded images of a batch in which each row stands `times` times."""
    fields = {**images, "pooler_output": [features_for_tokens(visual, images.pooler_output, kind)]}
    for name in fields.keys() & PER_TOKEN:
        fields[name] = [part for part in by_row(visual, fields[name]) for _ in range(times)]
    return type(images)(**fields)
