"""The Idefics3 tower, able to run on groups of patches in place of the patches.

As in Token Merging (Bolya et al., ICLR 2023), a group draws as much attention as its patches would together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionAttention, Idefics3VisionTransformer

from ..pruning.patch_groups import find_anchors

NOT_COMPUTED = -1


class GroupAttention(Idefics3VisionAttention):
    """Given `log_sizes`, one tensor per tile, the input is those tiles' groups in a row, and each tile sees itself."""

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        log_sizes: Sequence[Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if log_sizes is None:
            return super().forward(hidden_states, attention_mask, **kwargs)
        queries, keys, values = (
            project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2).split([*map(len, log_sizes)], 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = [  # always SDPA, which is fused too: flash attention's own kernel takes no bias
            scaled_dot_product_attention(query, key, value, bias.to(query)[None, None, None], dropout, scale=self.scale)
            for query, key, value, bias in zip(queries, keys, values, log_sizes, strict=True)
        ]
        return self.out_proj(torch.cat(mixed, dim=2).transpose(1, 2).flatten(2)), None


class GroupedStates(NamedTuple):
    """Each is (tiles, patches, ...): a patch has its group's states, or zeros if it was not computed."""

    last: Tensor
    before_last: Tensor  # the input of the last layer
    work: Tensor  # one over the size of the group


class MergingTower(Idefics3VisionTransformer):
    """The stock tower, with the stock `forward` and weights, and `run_groups`."""

    def __init__(self, config: Idefics3VisionConfig) -> None:
        super().__init__(config)
        for layer in self.encoder.layers:
            layer.self_attn = GroupAttention(config)
        self.post_init()

    @torch.no_grad()
    def anchors(self, device: torch.device) -> Tensor:
        side = self.embeddings.num_patches_per_side
        positions = self.embeddings.position_embedding(torch.arange(side * side, device=device))
        return find_anchors(positions.view(side, side, -1)).to(device)

    def run_groups(self, tiles: Tensor, leaders: Tensor) -> GroupedStates:
        """`leaders` (tiles, patches) names the group of each patch by one of its patches, or is `NOT_COMPUTED`."""
        count, patches = leaders.shape
        side = self.embeddings.num_patches_per_side
        embedded = self.embeddings(tiles, tiles.new_ones((count, side, side), dtype=torch.bool)).flatten(0, 1)
        leaders = leaders.to(embedded.device)
        computed = (leaders != NOT_COMPUTED).flatten()
        if not computed.any():
            nothing = torch.zeros_like(embedded).view(count, patches, -1)
            return GroupedStates(nothing, nothing, torch.zeros_like(leaders).float())
        offsets = patches * torch.arange(count, device=leaders.device)[:, None]
        names, group, sizes = (leaders + offsets).flatten()[computed].unique(return_inverse=True, return_counts=True)
        per_tile = [number for number in (names // patches).bincount().tolist() if number]
        log_sizes = sizes.float().log().split(per_tile)
        states = before_last = _group_means(embedded[computed], group, sizes)[None]
        for layer in self.encoder.layers:
            before_last, states = states, layer(states, None, log_sizes=log_sizes)
        slots = torch.full_like(computed, len(sizes), dtype=torch.long).masked_scatter(computed, group)
        parts = self.post_layernorm(states)[0], before_last[0], 1 / sizes[:, None]
        last, before_last, work = (pad(part, (0, 0, 0, 1))[slots.to(part.device).view_as(leaders)] for part in parts)
        return GroupedStates(last, before_last, work[..., 0])


def _group_means(states: Tensor, group: Tensor, sizes: Tensor) -> Tensor:
    """Member by member, since scattered sums vary between GPU runs."""
    ordered, starts = states[group.argsort(stable=True)].float(), sizes.cumsum(0) - sizes
    members = (ordered[starts + turn % sizes] * (turn < sizes)[:, None] for turn in range(1, int(sizes.max())))
    return (sum(members, ordered[starts]) / sizes[:, None]).to(states.dtype)
