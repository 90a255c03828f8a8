"""Where tokens lie: in a tensor that rows of different lengths share, in the input, and on mRoPE's three axes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batching import length_mask, send
from ..pruning.rows import Rows
from .pruned_cache import EMPTY, CacheMetadata


def widened(values: Tensor, width: int, filler: int = 0) -> Tensor:
    """Pad (batch, length, ...) on the right, where causal attention needs no mask to ignore it."""
    missing = width - values.shape[1]
    return pad(values, [0, 0] * (values.ndim - 2) + [0, missing], value=filler) if missing else values


@dataclass(frozen=True, eq=False)
class Packing:
    """Moves between (batch, width, size) and (1, real tokens, size), so that padding costs no matrix products."""

    real: Tensor | None  # indices into batch * width; None if nothing is padding
    batch: int
    width: int
    lengths: tuple[int, ...] = ()  # of the rows, if any is padded

    @classmethod
    def of(cls, lengths: np.ndarray, width: int, device: torch.device) -> "Packing | None":
        """For rows that are padded on the right. None if none is."""
        if (lengths == width).all():
            return None
        return cls(
            send(np.flatnonzero(length_mask(lengths, width)), device), len(lengths), width, tuple(lengths.tolist())
        )

    def pack(self, padded: Tensor) -> Tensor:
        if self.real is None:
            return padded
        return padded.flatten(0, 1).index_select(0, self.real.to(padded.device))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        if self.real is None:
            return packed
        padded = packed.new_zeros(self.batch * self.width, packed.shape[-1])
        return padded.index_copy_(0, self.real.to(packed.device), packed[0]).view(self.batch, self.width, -1)


@dataclass(frozen=True, eq=False)
class Layout:
    """The tokens of one call, as the layers of one stage get them."""

    metadata: CacheMetadata
    packing: Packing | None = None  # None lets the layers run their stock forward
    rows: Rows | None = None

    @classmethod
    def of_rows(cls, rows: Rows, width: int, length: int, renumbered: bool) -> "Layout":
        packing, live = Packing.of(rows.lengths, width, rows.device), rows.columns
        columns = widened(live.masked(live.values + rows.past, EMPTY), width, EMPTY)
        positions, image_start = widened(live.masked(rows.positions, 0), width), widened(rows.image_start, width)
        deltas = torch.zeros_like(columns)
        metadata = CacheMetadata(columns, positions, image_start, deltas, length, packing is not None, renumbered)
        return cls(metadata, packing, rows)

    def scatter_to_input(self, states: Tensor) -> Tensor:
        """Put (batch, width, ...) back in this call's columns. Dropped, merged and padded ones get zeros."""
        if self.rows is None:
            return states
        live = self.rows.columns
        targets = live.masked(live.values, EMPTY).masked_fill(self.rows.ranks % 2 == 0, EMPTY)
        return spread(states[:, : self.rows.width], targets, self.metadata.length - self.rows.past)


def spread(states: Tensor, targets: Tensor, length: int) -> Tensor:
    """Move `states[b, i]` to column `targets[b, i]` of (batch, length, ...). Negative targets are left out."""
    targets = targets.to(states.device)
    rows = torch.arange(len(states), device=states.device)[:, None]
    with_spare_column = states.new_zeros(len(states), length + 1, *states.shape[2:])
    with_spare_column.index_put_((rows, targets.masked_fill(targets < 0, length)), states)
    return with_spare_column[:, :length].contiguous()


def is_mrope(position_ids: Tensor | None) -> bool:
    """(3, batch, length), or four with the plain count first. 2-D positions only count the tokens."""
    return position_ids is not None and position_ids.ndim == 3


def mrope_offsets_of(axes: Tensor) -> Tensor:
    """From one image's or clip's positions (3, tokens), which start at 0, a form that holds wherever it stands.

    Each token gets four numbers, all zero for text: by how much it slows the furthest position reached, and how far it
    is from that position on each axis.
    """
    reached = axes.amax(0).cummax(0).values
    return torch.cat([1 - reached.diff(prepend=reached.new_tensor([-1]))[None], axes - reached]).T


def position_delta_of(mrope_offsets: Tensor) -> Tensor:
    """How far the furthest position reached is behind the count of tokens, (batch, length)."""
    return mrope_offsets[..., 0].cumsum(1)


def mrope_position_ids(counted: Tensor, mrope_offsets: Tensor) -> Tensor:
    """The positions (3, batch, length) of tokens that are `counted` (batch, length)."""
    mrope_offsets = mrope_offsets.to(counted.device)
    return counted - position_delta_of(mrope_offsets) + mrope_offsets[..., 1:].permute(2, 0, 1)
