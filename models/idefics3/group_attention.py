"""Attention within each tile, when the tiles hold different numbers of groups of patches."""

from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionAttention

from ..batching import length_mask, send

LENGTHS = 4  # to which an accelerator's tiles are padded: cuDNN makes a new plan for every shape that it meets
ALIGNMENT = 16  # CUDA's memory-efficient kernel wants each row of the bias to start at a multiple of this
CPU_KEYS = 32  # in bfloat16, a CPU's kernel is up to twice as fast on a multiple of this many keys


class TileBatches(NamedTuple):
    """The calls of attention that cover all tiles. Each bias has its own memory, and so an aligned start."""

    biases: list[Tensor]  # (tiles, 1, 1, length): the log of each group's size, and -inf on padding
    gather: Tensor | None = None  # the group in each slot of the batches; None if each tile is a batch, unpadded
    scatter: Tensor | None = None  # the slot of each group

    @classmethod
    def plan(cls, sizes: np.ndarray, per_tile: np.ndarray, patches: int, like: Tensor) -> "TileBatches":
        """A CPU pays for padding, and takes tile by tile. An accelerator pays for calls, and for new shapes."""
        log_sizes, starts = np.log(sizes, dtype=np.float32), per_tile.cumsum() - per_tile
        if like.device.type == "cpu":
            return cls([like.new_tensor(tile).view(1, 1, 1, -1) for tile in np.split(log_sizes, starts[1:])])
        unit = ALIGNMENT * ceil(patches / LENGTHS / ALIGNMENT)
        lengths, biases, groups = unit * -(-per_tile // unit), [], []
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


class GroupAttention(Idefics3VisionAttention):
    """Given `tile_batches`, the input is the groups of some tiles in a row, and each tile sees only itself."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        tile_batches: TileBatches | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        if tile_batches is None:
            return super().forward(hidden_states, attention_mask, **kwargs)
        biases, gather, scatter = tile_batches
        projected = [project(hidden_states) for project in (self.q_proj, self.k_proj, self.v_proj)]
        if gather is not None:
            projected = [states.index_select(1, gather.to(states.device)) for states in projected]
        parts = [states.split([bias.numel() for bias in biases], dim=1) for states in projected]
        mixed = torch.cat([*map(self._attend, biases, *parts)], dim=1)
        return self.out_proj(mixed if scatter is None else mixed.index_select(1, scatter.to(mixed.device))), None

    def _attend(self, bias: Tensor, *states: Tensor) -> Tensor:
        """Always SDPA, which is fused too: flash attention's own kernel takes no bias."""
        queries, keys, values = (x.view(len(bias), bias.shape[3], -1, self.head_dim).transpose(1, 2) for x in states)
        if queries.is_cpu and queries.dtype == torch.bfloat16 and (spare := -bias.shape[3] % CPU_KEYS):
            keys, values = (pad(x, (0, 0, 0, spare)) for x in (keys, values))
            bias = pad(bias, (0, spare), value=-torch.inf)
        dropout = self.dropout if self.training else 0.0
        mixed = scaled_dot_product_attention(queries, keys, values, bias.to(queries), dropout, scale=self.scale)
        return mixed.transpose(1, 2).reshape(states[0].shape)
