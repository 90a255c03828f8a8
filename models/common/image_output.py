"""What the tower hands to the language model, and how it is matched with the image tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

PER_TOKEN = ("pooler_output", "shown", "patch_work", "cues")


@dataclass
class LeanImageOutput(BaseModelOutputWithPooling):
    """Like `pooler_output`, each added field is a list of tensors that together have an entry for every image token."""

    shown: list[Tensor] | None = None  # (tokens,), false where the token's tile was left out
    patch_work: list[Tensor] | None = None  # (tokens, patches per token), as in `RowReport`
    cues: list[Tensor] | None = None  # (tokens, 1 + key size), from `tower_cues`


def features_for_tokens(visual: Tensor, features: Sequence[Tensor], kind: str = "image") -> Tensor:
    """The images' features, one row for each image token of the batch, in reading order."""
    require_matching_images(visual, features, kind)
    return torch.cat([part.flatten(0, -2) for part in features])


def require_matching_images(visual: Tensor, features: Sequence[Tensor], kind: str = "image") -> None:
    """Every image token needs a feature, and no image may straddle two rows."""
    tokens = visual.sum(1).tolist()
    sizes = [part.shape[:-1].numel() for part in features]
    if sum(tokens) != sum(sizes) or not {*accumulate(tokens)} <= {0, *accumulate(sizes)}:
        media = "images" if kind == "image" else "clips"
        raise ValueError(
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


def repeat_rows(visual: Tensor, images: Any, times: int) -> Any:
    """The encoded images of a batch in which each row stands `times` times."""
    fields = {**images, "pooler_output": [features_for_tokens(visual, images.pooler_output)]}
    for name in fields.keys() & PER_TOKEN:
        fields[name] = [part for part in by_row(visual, fields[name]) for _ in range(times)]
    return type(images)(**fields)
