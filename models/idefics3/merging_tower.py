"""The Idefics3 vision encoder, able to run on groups of patches in place of the patches.

As in Token Merging (Bolya et al., ICLR 2023), a group draws as much attention as its patches would together.
"""

from math import pi, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad
from transformers import Idefics3VisionConfig
from transformers.activations import GELUTanh
from transformers.models.idefics3.modeling_idefics3 import Idefics3EncoderLayer, Idefics3VisionTransformer

from ..batching import length_mask, send
from ..vision.patch_groups import find_anchors
from .group_attention import GroupAttention, TileBatches

NOT_COMPUTED = -1
GELU_SLOPE, GELU_CUBIC = sqrt(8 / pi), 0.044715


class GroupedStates(NamedTuple):
    """Each is (tiles, patches, ...): a patch has its group's states, or zeros if it was not computed."""

    last: Tensor
    before_last: Tensor  # the input of the last layer
    work: Tensor  # one over the size of the group


class GroupLayer(Idefics3EncoderLayer):
    """A CPU's kernel for the tanh approximation of GELU is slow, so groups do without it there."""

    def __init__(self, config: Idefics3VisionConfig) -> None:
        super().__init__(config)
        self.self_attn = GroupAttention(config)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None, **kwargs: object) -> Tensor:
        if not (hidden_states.is_cpu and "tile_batches" in kwargs and isinstance(self.mlp.activation_fn, GELUTanh)):
            return super().forward(hidden_states, attention_mask, **kwargs)
        states = hidden_states + self.self_attn(self.layer_norm1(hidden_states), attention_mask, **kwargs)[0]
        return states + self.mlp.fc2(_fast_gelu(self.mlp.fc1(self.layer_norm2(states))))


def _fast_gelu(inputs: Tensor) -> Tensor:
    """In bfloat16 the exact GELU, which differs by less than 0.0005. In float32 the same function, by a sigmoid."""
    if inputs.dtype == torch.bfloat16:
        return torch.ops.aten.gelu_(inputs)
    if inputs.dtype != torch.float32 or inputs.requires_grad:
        return gelu(inputs, approximate="tanh")
    cubic = torch.addcmul(inputs.new_tensor(GELU_SLOPE), inputs, inputs, value=GELU_SLOPE * GELU_CUBIC).mul_(inputs)
    return inputs.mul_(cubic.sigmoid_())


class MergingTower(Idefics3VisionTransformer):
    """The stock encoder, with the stock `forward` and weights, and `run_groups`."""

    _no_split_modules = ["Idefics3VisionEmbeddings", "GroupLayer"]

    def __init__(self, config: Idefics3VisionConfig) -> None:
        super().__init__(config)
        self.encoder.layers = nn.ModuleList(GroupLayer(config) for _ in self.encoder.layers)
        self.post_init()

    @torch.no_grad()
    def anchors(self, device: torch.device) -> Tensor:
        side = self.embeddings.num_patches_per_side
        positions = self.embeddings.position_embedding(torch.arange(side * side, device=device))
        return find_anchors(positions.view(side, side, -1)).to(device)

    def run_groups(self, tiles: Tensor, group_ids: Tensor) -> GroupedStates:
        """`group_ids` (tiles, patches) names the group of each patch by one of its patches, or is `NOT_COMPUTED`."""
        (count, patches), on_host = group_ids.shape, group_ids.cpu().numpy()
        side = self.embeddings.num_patches_per_side
        embedded = self.embeddings(tiles, tiles.new_ones((count, side, side), dtype=torch.bool)).flatten(0, 1)
        computed = np.flatnonzero(on_host != NOT_COMPUTED)
        if not len(computed):
            nothing = torch.zeros_like(embedded).view(count, patches, -1)
            return GroupedStates(nothing, nothing, nothing[..., 0].float())
        names = (on_host + patches * np.arange(count)[:, None]).flatten()[computed]
        names, group, sizes = np.unique(names, return_inverse=True, return_counts=True)
        per_tile = np.unique(names // patches, return_counts=True)[1]
        batches = TileBatches.plan(sizes, per_tile, patches, embedded)
        states = before_last = _group_means(embedded, computed[group.argsort(kind="stable")], sizes)[None]
        for layer in self.encoder.layers:
            before_last, states = states, layer(states, None, tile_batches=batches)
        slots = np.full(count * patches, len(sizes))
        slots[computed] = group
        by_tile = slots.reshape(count, patches)
        parts = self.post_layernorm(states)[0], before_last[0]
        last, before_last = (pad(part, (0, 0, 0, 1))[send(by_tile, part.device)] for part in parts)
        return GroupedStates(last, before_last, send(np.append(1 / sizes, 0).astype(np.float32)[by_tile], last.device))


def _group_means(states: Tensor, members: np.ndarray, sizes: np.ndarray) -> Tensor:
    """`members` lists the patches group by group. They are added in turn, since scattered sums vary on a GPU."""
    table = np.full((len(sizes), sizes.max()), len(states))  # the padding is a row of zeros
    table[length_mask(sizes, sizes.max())] = members
    padded = pad(states, (0, 0, 0, 1))
    first, *others = (padded.index_select(0, turn) for turn in send(table.T, states.device))
    return (sum(others, first.float()) / send(sizes[:, None], states.device)).to(states.dtype)
