"""How rows of different lengths share one tensor, and how results find their way back to the input's columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..pruning.rows import Row
from .pruned_cache import EMPTY, Slots


def stack_rows(rows: Sequence[Tensor], width: int, filler: int = 0) -> Tensor:
    """Stack rows with the padding on the right, where causal attention needs no mask to ignore it."""
    return torch.stack([pad(row, [0, 0] * (row.ndim - 1) + [0, width - len(row)], value=filler) for row in rows])


@dataclass(frozen=True, eq=False)
class Packing:
    """Moves between (batch, width, size) and (1, real tokens, size), so that padding costs no matrix products."""

    real: Tensor | None  # indices into batch * width; None if nothing is padding
    batch: int
    width: int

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

    slots: Slots
    packing: Packing | None = None  # None lets the layers run their stock forward
    rows: Sequence[Row] = ()

    @classmethod
    def of_rows(cls, rows: Sequence[Row], width: int, length: int, renumbered: bool) -> "Layout":
        has_empty = any(len(row) < width for row in rows)
        columns = stack_rows([row.columns for row in rows], width, EMPTY)
        slots = Slots(
            columns,
            stack_rows([row.positions for row in rows], width),
            stack_rows([row.image_start for row in rows], width),
            torch.zeros_like(columns),
            length,
            has_empty,
            renumbered,
        )
        if not has_empty:
            return cls(slots, None, rows)
        spans = [torch.arange(len(row), device=row.columns.device) + index * width for index, row in enumerate(rows)]
        return cls(slots, Packing(torch.cat(spans), len(rows), width), rows)

    def line_up(self, states: Tensor, past: int) -> Tensor:
        """Put (batch, width, ...) back in this call's columns. Dropped, merged and padded ones get zeros."""
        states = states[:, : self.slots.columns.shape[1]]  # layer 0 gives its output before the padding is cut
        is_merged = stack_rows([row.is_merged for row in self.rows], states.shape[1])
        targets = (self.slots.columns - past).masked_fill(is_merged, EMPTY)
        return spread(states, targets, self.slots.length - past)


def spread(states: Tensor, targets: Tensor, length: int) -> Tensor:
    """Move `states[b, i]` to column `targets[b, i]` of (batch, length, ...). Negative targets are left out."""
    targets = targets.to(states.device)
    rows = torch.arange(len(states), device=states.device)[:, None]
    with_spare_column = states.new_zeros(len(states), length + 1, *states.shape[2:])
    return with_spare_column.index_put_((rows, targets.masked_fill(targets < 0, length)), states)[
        :, :length
    ].contiguous()
