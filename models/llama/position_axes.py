"""Positions on three axes (time, row, column), as Qwen-VL has them. Text stands at the same position on all three."""

import torch
from torch import Tensor


def has_axes(position_ids: Tensor | None) -> bool:
    """(3, batch, length), or four with the plain count first. 2-D positions only count the tokens."""
    return position_ids is not None and position_ids.ndim == 3


def token_places(axes: Tensor) -> Tensor:
    """From one image's or clip's positions (3, tokens), which start at 0, a form that holds wherever it stands.

    Each token gets four numbers, all zero for text: by how much it slows the furthest position reached, and how far it
    is from that position on each axis.
    """
    reached = axes.amax(0).cummax(0).values
    return torch.cat([1 - reached.diff(prepend=reached.new_tensor([-1]))[None], axes - reached]).T


def behind_the_count(places: Tensor) -> Tensor:
    """How far the furthest position reached is behind the count of tokens, (batch, length)."""
    return places[..., 0].cumsum(1)


def axes_of(counted: Tensor, places: Tensor) -> Tensor:
    """The positions (3, batch, length) of tokens that are `counted` (batch, length)."""
    places = places.to(counted.device)
    return counted - behind_the_count(places) + places[..., 1:].permute(2, 0, 1)
