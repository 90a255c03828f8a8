"""The Idefics3 vision encoder, able to run on groups of patches in place of the patches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import (
    Idefics3EncoderLayer,
    Idefics3VisionAttention,
    Idefics3VisionTransformer,
)

from ..batching import concatenated
from ..graphs import UNCOMPILED, Graphs
from ..vision.group_encoding import NOT_COMPUTED, encode_groups
from ..vision.group_layers import GroupAttentionMixin, GroupLayerMixin
from ..vision.patch_groups import find_anchors


class GroupedStates(NamedTuple):
    """The fields of `PatchStates`."""

    last: Tensor
    before_last: Tensor | None  # the input of the last layer
    work: Tensor


class GroupAttention(GroupAttentionMixin, Idefics3VisionAttention):
    pass


class GroupLayer(GroupLayerMixin, Idefics3EncoderLayer):
    attention_class = GroupAttention


class RunsGroups:
    """For an encoder with these parts, whose layers take `tile_batches`."""

    embeddings: Any
    encoder: Any
    post_layernorm: Any

    @torch.no_grad()
    def anchors(self, device: torch.device) -> Tensor:
        side = self.embeddings.num_patches_per_side
        positions = self.embeddings.position_embedding(torch.arange(side * side, device=device))
        return find_anchors(positions.view(side, side, -1)).to(device)

    def run_groups(
        self, tiles: Tensor, group_ids: Tensor, graphs: Graphs = UNCOMPILED, with_before_last: bool = False
    ) -> GroupedStates:
        """`group_ids` are those of `encode_groups`."""
        side, depth, group_ids = self.embeddings.num_patches_per_side, len(self.encoder.layers), group_ids.cpu()
        # One tile's values stay in a CPU's cache, and with its channels last the convolution needs no reordering.
        parts = (own.to(memory_format=torch.channels_last) for own in tiles.split(1)) if tiles.is_cpu else [tiles]
        embedded = [self.embeddings(own, own.new_ones((len(own), side, side), dtype=torch.bool)) for own in parts]
        states, work = encode_groups(
            self.encoder.layers,
            concatenated(embedded),
            group_ids,
            (depth - 1, depth) if with_before_last else (depth,),
            graphs,
        )
        last = self.post_layernorm(states[depth])
        if (group_ids == NOT_COMPUTED).any():
            last = last * (group_ids != NOT_COMPUTED)[..., None].to(last)
        return GroupedStates(last, states.get(depth - 1), work)


class MergingTower(RunsGroups, Idefics3VisionTransformer):
    """The stock encoder, with the stock `forward` and weights, and `run_groups`."""

    _no_split_modules = ["Idefics3VisionEmbeddings", "GroupLayer"]

    def __init__(self, config: Idefics3VisionConfig) -> None:
        super().__init__(config)
        self.encoder.layers = nn.ModuleList(GroupLayer(config) for _ in self.encoder.layers)
        self.post_init()
