"""What a vision encoder's attention says about its patches. Fused attention hides it, so it is recomputed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from ..batching import chunk_size, take

QUERIES_AT_ONCE = 64  # at least
NEWLINE, OVERVIEW = 0, 1  # among an image's tiles; those of its grid follow
MOST_TILES = 256  # up to which bfloat16 holds every whole number


class ProjectorInputs(NamedTuple):
    """The tokens of a vision encoder with a class token, before the projector. The tensors are (batch, tokens, ...)."""

    images: Tensor  # the number of the token's image in its row
    tiles: Tensor  # the number of its tile in that image
    states: Tensor
    class_states: Tensor  # of its tile
    project: Callable[[Tensor], Tensor]

    @staticmethod
    def packed(states: Tensor, tiles: Tensor) -> Tensor:
        """From (tiles, class token + patches, hidden) and the tiles' numbers, one vector for each patch."""
        patches = states[:, 1:]
        numbers = tiles.to(states)[:, None, None].expand(-1, patches.shape[1], 1)
        starts = torch.zeros_like(numbers)
        starts[:, 0] = numbers[:, 0] == OVERVIEW
        return torch.cat([starts, numbers, patches, states[:, :1].expand_as(patches)], dim=2)

    @classmethod
    def unpacked(cls, values: Tensor, project: Callable[[Tensor], Tensor]) -> "ProjectorInputs":
        states, class_states = values[..., 2:].chunk(2, dim=2)
        return cls(values[..., 0].long().cumsum(1), values[..., 1].long(), states, class_states, project)

    def at(self, indices: Tensor) -> "ProjectorInputs":
        images, tiles, states, class_states = (take(part, indices).to(indices.device) for part in self[:4])
        return ProjectorInputs(images, tiles, states, class_states, self.project)

    @property
    def tile_labels(self) -> Tensor:
        return self.images * MOST_TILES + self.tiles


@torch.no_grad()
def compute_attention_stats(
    layer: nn.Module, inputs: Tensor, has_class_token: bool, norm: str = "layer_norm1", real: Tensor | None = None
) -> Tensor:
    """For an encoder layer and its `inputs` (images, patches, hidden), give (images, patches, 1 + head_dim).

    First comes the attention that a patch gets from the class token, or else from all patches. Then comes its key.
    Both are means over the heads. `norm` names the layer's norm before its attention. `real` (images, patches) is
    false on padding.
    """
    attention, attention_stats = layer.get_submodule("self_attn"), []
    at_once = chunk_size(inputs.device, inputs[0].numel())
    for start in range(0, len(inputs), at_once):
        states = layer.get_submodule(norm)(inputs[start : start + at_once])
        queries, keys = (
            attention.get_submodule(name)(part).float().unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
            for name, part in (("q_proj", states[:, :1] if has_class_token else states), ("k_proj", states))
        )  # (images, heads, patches, head_dim)
        own = None if real is None else real[start : start + at_once].to(keys.device)
        attention_stats.append(stats_of_heads(queries, keys, own))
    return torch.cat(attention_stats)


def stats_of_heads(queries: Tensor, keys: Tensor, real: Tensor | None = None) -> Tensor:
    """`compute_attention_stats` from (images, heads, patches, head_dim)."""
    return torch.cat([attention_received(queries, keys, real)[..., None], keys.mean(1)], dim=2)


def attention_received(queries: Tensor, keys: Tensor, real: Tensor | None = None) -> Tensor:
    """From (images, heads, patches, head_dim), each patch's mean weight over heads and queries: (images, patches).

    `real` (images, patches) is false on the padding of both.
    """
    images, heads, patches, head_dim = keys.shape
    at_once = max(QUERIES_AT_ONCE, chunk_size(keys.device, images * heads * patches))
    scaled, transposed = (queries * head_dim**-0.5).flatten(0, 1), keys.flatten(0, 1).mT
    received = keys.new_zeros(images, patches)
    for start in range(0, queries.shape[2], at_once):
        logits = scaled[:, start : start + at_once].bmm(transposed).view(images, heads, -1, patches)
        if real is None:
            received += logits.softmax(3).sum((1, 2))
        else:
            weights = logits.masked_fill_(~real[:, None, None], -torch.inf).softmax(3).sum(1)
            received += weights.masked_fill(~real[:, start : start + at_once, None], 0).sum(1)
    return received / (heads * (queries.shape[2] if real is None else real.sum(1, keepdim=True)))


@torch.no_grad()
def qwen_attention_stats(tower: Any, before_last: Tensor, grid: Tensor) -> Tensor:
    """For Qwen-VL, which has a joint QKV projection and RoPE: of one image or frame, from the last block's input."""
    block, merge = tower.blocks[-1], tower.spatial_merge_size
    if hasattr(tower, "window_size"):  # Qwen2.5-VL holds its patches window by window
        order, _ = get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        before_last = before_last.unflatten(0, (-1, merge**2))[order.argsort().to(before_last.device)].flatten(0, 1)
    projected = block.attn.qkv(block.norm1(before_last)).float()
    queries, keys, _ = projected.unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    rotary = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb  # before transformers 5.26
    positions = get_vision_position_ids(grid, merge).to(queries.device)
    rotation = [part.to(queries.device) for part in rotary(queries, positions)]
    queries, turned = (part.transpose(0, 1) for part in apply_rotary_pos_emb_vision(queries, keys, *rotation))
    attention_stats = torch.cat([attention_received(queries[None], turned[None]).T, keys.mean(1)], dim=1)
    return attention_stats.unflatten(0, (-1, merge**2)).mean(1)
