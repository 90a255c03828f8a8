"""Running a vision encoder's layers on groups of patches in place of the patches.

As in Token Merging (Bolya et al., ICLR 2023), a group draws as much attention as its patches would together.
"""

from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..batching import length_mask, send
from ..graphs import UNCOMPILED, Graphs
from .frame_reuse import FrameBatches, last_computed
from .tile_batches import TileBatches

NOT_COMPUTED, REUSED = -1, -2
MOST_MEMBERS = 4  # of a group, whose mean it starts from. Only padding forms larger groups


class PatchStates(NamedTuple):
    """Each is (tiles, patches, ...): a patch has its group's states, or zeros if it was not computed."""

    hidden_states: dict[int, Tensor]  # after so many layers
    work: Tensor  # one over the size of the group, or 0 if the patch was not computed for this tile


class FusedLayers(nn.ModuleList):
    """An encoder's layers that have a faster way through all of them."""

    def run_tile(self, states: Tensor, bias: Tensor, depths: Collection[int]) -> dict[int, Tensor]:
        """From one tile's groups (groups, hidden) and the bias on their keys, the states at the last two `depths`."""
        raise NotImplementedError


def encode_groups(
    layers: Iterable[nn.Module],
    embedded: Tensor,
    group_ids: Tensor,
    depths: Collection[int],
    graphs: Graphs = UNCOMPILED,
) -> PatchStates:
    """Run `embedded` (tiles, patches, hidden) as far as the last of `depths`.

    `group_ids` (tiles, patches) names the group of each patch by one of its patches. Or it is `NOT_COMPUTED`, or
    `REUSED` from the tile before. A tile that is all `REUSED - n` repeats the one that is n further back.

    A CPU takes as few tiles at once as it can: with more, it waits for fresh memory.
    """
    on_host = group_ids.cpu().numpy()
    if not isinstance(layers, FusedLayers) or min(depths) < len(layers) - 1:
        layers = [*layers][: max(depths)]
    is_repeat, sources = on_host.max(1) <= REUSED, np.arange(len(on_host))
    for index in np.flatnonzero(is_repeat):
        sources[index] = sources[index - 1 - (REUSED - on_host[index, 0])]
    if is_repeat.any():
        own, spread = np.flatnonzero(~is_repeat), (np.cumsum(~is_repeat) - 1)[sources]
        states, work = encode_groups(
            layers, embedded[send(own, embedded.device)], torch.from_numpy(on_host[own]), depths, graphs
        )
        states = {depth: one[send(spread, one.device)] for depth, one in states.items()}
        return PatchStates(states, work[send(spread, work.device)] * send(~is_repeat[:, None], work.device))
    starts = np.flatnonzero((on_host != REUSED).all(1)).tolist() if embedded.is_cpu else [0]
    parts = [_encode(layers, embedded[a:b], on_host[a:b], depths, graphs) for a, b in pairwise([*starts, len(on_host)])]
    hidden_states = {depth: torch.cat([part.hidden_states[depth] for part in parts]) for depth in depths}
    return PatchStates(hidden_states, torch.cat([part.work for part in parts]))


def _encode(
    layers: Iterable[nn.Module], embedded: Tensor, group_ids: np.ndarray, depths: Collection[int], graphs: Graphs
) -> PatchStates:
    (count, patches), computed = group_ids.shape, np.flatnonzero(group_ids >= 0)
    if not len(computed):
        nothing = torch.zeros_like(embedded)
        return PatchStates(dict.fromkeys(depths, nothing), nothing[..., 0].float())
    names = (group_ids + patches * np.arange(count)[:, None]).flatten()[computed]
    names, group, sizes = np.unique(names, return_inverse=True, return_counts=True)
    per_tile, slots = np.bincount(names // patches, minlength=count), np.full(count * patches, len(sizes))
    slots[computed] = group
    work = np.append(1 / sizes, 0).astype(np.float32)[slots.reshape(count, patches)]
    slots = slots[last_computed(group_ids != REUSED)]
    batches: TileBatches | FrameBatches
    if (group_ids == REUSED).any():
        batches = FrameBatches.plan(per_tile.tolist(), [own[own < len(sizes)] for own in slots], embedded.device)
        graphs = UNCOMPILED
    else:
        batches = TileBatches.plan(sizes, per_tile[per_tile > 0], patches, embedded, graphs.config is not None)
    states = _group_means(embedded.flatten(0, 1), computed[group.argsort(kind="stable")], sizes)[None]
    hidden_states = {
        depth: pad(own, (0, 0, 0, 1))[send(slots, own.device)]
        for depth, own in _run(layers, states, batches, depths, graphs).items()
    }
    return PatchStates(hidden_states, send(work, hidden_states[max(depths)].device))


def _run(
    layers: Iterable[nn.Module],
    states: Tensor,
    batches: TileBatches | FrameBatches,
    depths: Collection[int],
    graphs: Graphs,
) -> dict[int, Tensor]:
    if isinstance(layers, FusedLayers) and isinstance(batches, TileBatches):  # on a CPU, that is a single tile
        return layers.run_tile(states[0], batches.biases[0], depths)
    found = {0: states[0]} if 0 in depths else {}
    for depth, layer in enumerate(layers, 1):
        states = graphs.call(_run_layer, layer, states, batches)
        if depth in depths:
            found[depth] = states[0]
    return found


def _run_layer(layer: nn.Module, states: Tensor, batches: TileBatches | FrameBatches) -> Tensor:
    return layer(states, None, tile_batches=batches)


def _group_means(states: Tensor, members: np.ndarray, sizes: np.ndarray) -> Tensor:
    """`members` lists the patches group by group. They are added in turn, since scattered sums vary on a GPU."""
    table = np.full((len(sizes), sizes.max()), len(states))  # the padding is a row of zeros
    table[length_mask(sizes, sizes.max())] = members
    padded, counts = pad(states, (0, 0, 0, 1)), send(sizes[:, None].clip(max=MOST_MEMBERS), states.device)
    first, *others = (padded.index_select(0, turn) for turn in send(table.T[:MOST_MEMBERS], states.device))
    return (sum(others, first.float()) / counts).to(states.dtype)
