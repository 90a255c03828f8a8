"""Attention within each tile, when the tiles hold different numbers of groups of patches."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batching import length_mask, send

LENGTHS = 4  # to which an accelerator's tiles are padded: cuDNN makes a new plan for every shape that it meets
ALIGNMENT = 16  # CUDA's memory-efficient kernel wants each row of the bias to start at a multiple of this
CPU_KEYS = 32  # in bfloat16, a CPU's kernel is up to twice as fast on a multiple of this many keys

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # SDPA of queries, keys, values and a bias


class TileBatches(NamedTuple):
    """The calls of attention that cover all tiles. Each bias has its own memory, and so an aligned start."""

    biases: list[Tensor]  # (tiles, 1, 1, length): the log of each group's size, and -inf on padding
    gather: Tensor | None = None  # the group in each slot of the batches; None if each tile is a batch, unpadded
    scatter: Tensor | None = None  # the slot of each group

    @classmethod
    def plan(
        cls, sizes: np.ndarray, per_tile: np.ndarray, patches: int, like: Tensor, in_one: bool = False
    ) -> "TileBatches":
        """A CPU pays for padding, and takes tile by tile. An accelerator pays for calls, and for new shapes.

        `in_one` pads all tiles to the longest, for a compiled layer, which needs a graph for each number of calls.
        """
        log_sizes, starts = np.log(sizes, dtype=np.float32), per_tile.cumsum() - per_tile
        if like.device.type == "cpu":
            return cls([like.new_tensor(tile).view(1, 1, 1, -1) for tile in np.split(log_sizes, starts[1:])])
        unit = ALIGNMENT * ceil(patches / LENGTHS / ALIGNMENT)
        lengths, biases, groups = unit * -(-per_tile // unit), [], []
        lengths = np.full_like(lengths, lengths.max()) if in_one else lengths
        for length in np.unique(lengths):
            tiles = np.flatnonzero(lengths == length)
            tiles = np.resize(tiles, 1 << (len(tiles) - 1).bit_length())  # repeated, up to a power of two
            slots = np.where(length_mask(per_tile[tiles], length), starts[tiles, None] + np.arange(length), -1)
            bias = np.where(slots < 0, np.float32("-inf"), log_sizes[slots])
            biases.append(send(bias[:, None, None], like.device).to(like.dtype))
            groups.append(slots.flatten())
        in_slots = np.concatenate(groups)
        first_slots = np.unique(in_slots, return_index=True)[1][-len(sizes) :]
        return cls(biases, send(in_slots.clip(min=0), like.device), send(first_slots, like.device))

    def attend(self, attend: Attend, *projected: Tensor) -> Tensor:
        """The queries, keys, values and the result are (groups, heads, head_dim)."""
        if self.gather is not None:
            projected = tuple(states.index_select(0, self.gather.to(states.device)) for states in projected)
        parts = [states.split([bias.numel() for bias in self.biases]) for states in projected]
        mixed = torch.cat([_attend_batch(attend, *batch) for batch in zip(self.biases, *parts, strict=True)])
        return mixed if self.scatter is None else mixed.index_select(0, self.scatter.to(mixed.device))


def _attend_batch(attend: Attend, bias: Tensor, *states: Tensor) -> Tensor:
    queries, keys, values = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in states)
    if queries.is_cpu and queries.dtype == torch.bfloat16 and (spare := -bias.shape[3] % CPU_KEYS):
        keys, values = (pad(x, (0, 0, 0, spare)) for x in (keys, values))
        bias = pad(bias, (0, spare), value=-torch.inf)
    return attend(queries, keys, values, bias.to(queries)).transpose(1, 2).flatten(0, 1)
