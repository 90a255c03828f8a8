"""Qwen-VL's vision encoders on a part of their cells. A cell is the square of patches that becomes one token."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import vision_utils
from transformers.activations import GELUTanh
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision

from ..batching import beside_position_embeddings, own_precision, send
from ..vision.attention_stats import attention_received
from ..vision.frame_reuse import FrameBatches, find_changed, last_computed
from ..vision.group_layers import fast_gelu
from ..vision.image_output import LeanImageOutput
from ..vision.predictive_coding import find_unpredicted
from ..vision.tower_settings import EncoderSettings, TowerSettings

# From black to white in `pixel_values`. Qwen2-VL and Qwen2.5-VL normalize as CLIP does, and later ones to -1 and 1.
CLIP_RANGE, LATER_RANGE = 3.7, 2.0
CPU_PATCHES = 1024  # at once
Rotation = tuple[Tensor, ...]  # RoPE's cosines and sines


class QwenTower(Protocol):
    """The stock vision encoders. Only Qwen2.5-VL's has windows, and only later ones learnt positions and deepstack."""

    config: Any
    spatial_merge_size: int
    patch_size: int
    window_size: int
    num_grid_per_side: int
    interpolation_mode: str
    interpolation_align_corners: bool
    patch_embed: nn.Module
    pos_embed: nn.Embedding
    rotary_pos_emb: Callable[[Tensor, Tensor], Rotation]
    blocks: Sequence[nn.Module]
    merger: nn.Module
    deepstack_merger_list: Sequence[nn.Module]


class Cells(NamedTuple):
    """The cells of all of a call's images or videos, in the processor's order."""

    computed: np.ndarray  # a mask
    sources: np.ndarray  # the cell whose features each one gets: itself, one of an earlier frame, or -1

    @property
    def are_reused(self) -> bool:
        return bool((~self.computed & (self.sources >= 0)).any())


def encode_cells(
    tower: QwenTower,
    pixels: Tensor,
    grids: Tensor,
    is_video: bool,
    settings: EncoderSettings,
    required: Tensor | None = None,
) -> LeanImageOutput:
    """The features of cells that PixelPrune leaves out are zeros. Deepstack features are concatenated.

    `required` marks cells that stay in any case.
    """
    grids, per_cell = grids.cpu(), tower.spatial_merge_size**2
    cells = choose_cells(tower.config, pixels, grids, is_video, settings.tower or TowerSettings())
    if required is not None:
        computed = cells.computed | required.cpu().numpy()
        cells = Cells(computed, np.where(computed, np.arange(len(computed)), cells.sources))
    order, windows, frames = segments(tower, grids)
    running = order[cells.computed[order]]
    patches = patches_of(running, per_cell)
    states, rotation = _embed(tower, pixels, grids, patches)
    slots = np.full(len(order) + 1, len(running))
    slots[running] = np.arange(len(running))
    slots = slots[cells.sources]  # for each cell, its place among those that run, or one beyond them
    plans = [_attention_plan(own, cells, slots, per_cell, states.device) for own in (windows, frames)]
    deepstack, before_last = [], states
    for index, block in enumerate(tower.blocks):
        plan = plans[index in getattr(tower, "fullatt_block_indexes", [index])]
        before_last, states = states, _run_block(block, states, rotation, plan)
        if index in (indexes := getattr(tower, "deepstack_visual_indexes", [])):
            deepstack.append(tower.deepstack_merger_list[indexes.index(index)](states))
    last = tower.merger(states)
    fields = {"pooler_output": torch.cat([last, *(part.to(last.device) for part in deepstack)], dim=1)}
    fields = {name: pad(own, (0, 0, 0, 1))[send(slots, own.device)] for name, own in fields.items()}
    if settings.attention_stats:
        fields["attention_stats"] = _attention_stats(tower.blocks[-1], before_last, rotation, frames, slots, per_cell)
    fields["shown"] = send(cells.sources >= 0, last.device)
    fields["patch_work"] = send(cells.computed[:, None].repeat(per_cell, 1).astype(np.float32), last.device)
    sizes = (grids.prod(1) // per_cell).tolist()
    return LeanImageOutput(**{name: [*own.split(sizes)] for name, own in fields.items()})


def choose_cells(vision: Any, pixels: Tensor, grids: Tensor, is_video: bool, settings: TowerSettings) -> Cells:
    """`vision` is the encoder's config. One host-device sync."""
    merge, masks = vision.spatial_merge_size, []
    tolerance = settings.pixelprune_threshold * (
        LATER_RANGE if hasattr(vision, "num_position_embeddings") else CLIP_RANGE
    )
    for own, (frames, rows, columns) in zip(pixels.detach().split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        values = own.reshape(frames, rows // merge, columns // merge, -1)
        if is_video and settings.reuses:
            masks.append(find_changed(values, settings.reuse_below))
        elif not is_video and settings.pixelprune:
            masks.append(torch.stack([find_unpredicted(frame, tolerance) for frame in values]))
        else:
            masks.append(torch.ones_like(values[..., 0], dtype=torch.bool))
    computed = torch.cat([mask.flatten() for mask in masks]).cpu().numpy()
    if not is_video:
        return Cells(computed, np.where(computed, np.arange(len(computed)), -1))
    starts = np.cumsum([0, *(mask.numel() for mask in masks)])
    videos = zip(starts, np.split(computed, starts[1:-1]), masks, strict=False)
    return Cells(
        computed, np.hstack([at + last_computed(own.reshape(len(mask), -1)).ravel() for at, own, mask in videos])
    )


def segments(tower: QwenTower, grids: Tensor) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """The cells in the order in which the encoder holds them, and that order cut into windows and into frames."""
    merge = tower.spatial_merge_size
    frame_ends = vision_utils.get_vision_cu_seqlens(grids).numpy() // merge**2
    order, window_ends = np.arange(frame_ends[-1]), frame_ends
    if hasattr(tower, "window_size"):
        by_window, ends = vision_utils.get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
        order, window_ends = by_window.numpy(), ends.numpy() // merge**2
    return order, np.split(order, window_ends[1:-1]), np.split(order, frame_ends[1:-1])


def patches_of(cells: np.ndarray, per_cell: int) -> np.ndarray:
    return (cells[:, None] * per_cell + np.arange(per_cell)).ravel()


def _embed(tower: QwenTower, pixels: Tensor, grids: Tensor, patches: np.ndarray) -> tuple[Tensor, Rotation]:
    """Each patch keeps the position that it has in the whole image."""
    merge, states = tower.spatial_merge_size, tower.patch_embed(pixels[send(patches, pixels.device)])
    if hasattr(tower, "pos_embed"):
        corners, weights = (
            beside_position_embeddings(part[patches].to(states.device), cast(nn.Module, tower))
            for part in vision_utils.get_vision_interpolation_indices_and_weights(
                grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
            )
        )
        states = states + (tower.pos_embed(corners) * weights[..., None]).sum(1).to(states)
    rotary = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb  # before transformers 5.26
    return states, rotary(states, vision_utils.get_vision_position_ids(grids, merge)[patches].to(states.device))


def _attention_plan(
    stretches: list[np.ndarray], cells: Cells, slots: np.ndarray, per_cell: int, device: torch.device
) -> Tensor | FrameBatches:
    """If each segment sees only its own computed cells, the `cu_seqlens` that the stock blocks take."""
    counts = [per_cell * int(cells.computed[own].sum()) for own in stretches]
    if cells.are_reused:
        return FrameBatches.plan(counts, [patches_of(slots[own], per_cell) for own in stretches], device)
    return send(np.unique(np.cumsum([0, *counts])).astype(np.int32), device)


def _project(block: nn.Module, states: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries and keys after RoPE, the values, and the keys before it: (patches, heads, head_dim)."""
    projected = block.get_submodule("attn.qkv")(block.get_submodule("norm1")(states))
    queries, keys, values = projected.unflatten(1, (3, -1, rotation[0].shape[-1])).unbind(1)
    turned = apply_rotary_pos_emb_vision(queries, keys, *(part.to(keys.device) for part in rotation))
    return turned[0], turned[1], values, keys


def _attend_on_cpu(queries: Tensor, keys: Tensor, values: Tensor, ends: Tensor) -> Tensor:
    """Within each segment. The kernel is faster where each head is contiguous, most of all on long segments."""
    by_head = (
        part.transpose(0, 1).contiguous()[None].split(ends.diff().tolist(), 2) for part in (queries, keys, values)
    )
    return torch.cat([own[0].transpose(0, 1) for own in map(scaled_dot_product_attention, *by_head)])


def _run_block(block: nn.Module, states: Tensor, rotation: Rotation, plan: Tensor | FrameBatches) -> Tensor:
    """A CPU takes the MLP in parts that fit its cache, and without its slow kernel for GELU's tanh approximation."""
    output, norm, mlp = map(block.get_submodule, ("attn.proj", "norm2", "mlp"))
    in_parts = states.is_cpu and not torch.is_grad_enabled() and isinstance(getattr(mlp, "act_fn", None), GELUTanh)
    if isinstance(plan, FrameBatches):
        mixed = plan.attend(scaled_dot_product_attention, *_project(block, states, rotation)[:3])
    elif in_parts:
        mixed = _attend_on_cpu(*_project(block, states, rotation)[:3], plan)
    else:
        return block(states, cu_seqlens=plan, position_embeddings=rotation)
    attended = output(mixed.flatten(1))
    states = states.to(attended.device) + attended
    if not (in_parts and states.is_cpu and hasattr(mlp, "linear_fc1")):
        return states + mlp(norm(states))
    up, down = map(mlp.get_submodule, ("linear_fc1", "linear_fc2"))
    return torch.cat([part + down(fast_gelu(up(norm(part)))) for part in states.split(CPU_PATCHES)])


@torch.no_grad()
def _attention_stats(
    block: nn.Module, states: Tensor, rotation: Rotation, frames: list[np.ndarray], slots: np.ndarray, per_cell: int
) -> Tensor:
    """As `qwen_attention_stats`, among each frame's cells that have features."""
    queries, turned, _, keys = (part.float() for part in _project(block, states, rotation))
    stats, on_device = keys.new_zeros(len(slots), 1 + keys.shape[2]), partial(send, device=keys.device)
    for frame in frames:
        shown = frame[slots[frame] < len(keys) // per_cell]
        own = on_device(patches_of(slots[shown], per_cell))
        with own_precision(keys.device):
            received = attention_received(*(part[own].transpose(0, 1)[None] for part in (queries, turned)))
        stats[on_device(shown)] = torch.cat([received.T, keys[own].mean(1)], dim=1).unflatten(0, (-1, per_cell)).mean(1)
    return stats
