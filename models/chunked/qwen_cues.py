"""`tower_cues` for Qwen-VL's towers, whose attention has one joint projection and rotary positions."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from ..common.tower_cues import attention_received


@torch.no_grad()
def page_cues(tower: Any, before_last: Tensor, grid: Tensor) -> Tensor:
    """For one page, from the last block's input: each token's mean attention from all patches, then its mean key."""
    block, merge = tower.blocks[-1], tower.spatial_merge_size
    if hasattr(tower, "window_size"):  # Qwen2.5-VL holds its patches window by window
        order, _ = get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        before_last = before_last.unflatten(0, (-1, merge**2))[order.argsort().to(before_last.device)].flatten(0, 1)
    queries, keys, _ = (
        block.attn.qkv(block.norm1(before_last)).float().unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    )
    rotary = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb  # before transformers 5.26
    positions = get_vision_position_ids(grid, merge).to(queries.device)
    rotation = [part.to(queries.device) for part in rotary(queries, positions)]
    queries, turned = (part.transpose(0, 1) for part in apply_rotary_pos_emb_vision(queries, keys, *rotation))
    cues = torch.cat([attention_received(queries[None], turned[None]).T, keys.mean(1)], dim=1)
    return cues.unflatten(0, (-1, merge**2)).mean(1)
