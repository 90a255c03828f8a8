"""Running a vision encoder's layers on groups of patches in place of the patches.

As in Token Merging (Bolya et al., ICLR 2023), a group draws as much attention as its patches would together.
"""

from collections.abc import Collection, Iterable, Sequence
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


class TileGroups(NamedTuple):
    states: Tensor  # (groups, hidden)
    bias: Tensor  # (1, 1, 1, groups), on their keys


class FusedLayers(nn.ModuleList):
    """An encoder's layers that have a faster way through all of them."""

    def build(self) -> None:
        """Now, and not for the first tile."""
        raise NotImplementedError

    def run_tiles(self, tiles: Sequence[TileGroups], depths: Collection[int]) -> list[dict[int, Tensor]]:
        """Each tile's states at `depths`, which are among the last two."""
        raise NotImplementedError


class Groups(NamedTuple):
    """Those of some tiles that run together."""

    states: Tensor  # (groups, hidden)
    batches: TileBatches | FrameBatches | None  # None if there is no group
    slots: np.ndarray  # (tiles, patches): the group of each, or the number of groups
    work: np.ndarray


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
    parts = [_grouped(embedded[a:b], on_host[a:b], graphs) for a, b in pairwise([*starts, len(on_host)])]
    found = _run_parts(layers, parts, depths, graphs)
    hidden_states = {depth: _by_patch([own[depth] for own in found], parts) for depth in depths}
    return PatchStates(
        hidden_states, send(np.concatenate([part.work for part in parts]), hidden_states[max(depths)].device)
    )


def _grouped(embedded: Tensor, group_ids: np.ndarray, graphs: Graphs) -> Groups:
    (count, patches), computed = group_ids.shape, np.flatnonzero(group_ids >= 0)
    if not len(computed):
        return Groups(embedded[0, :0], None, np.zeros_like(group_ids), np.zeros(group_ids.shape, np.float32))
    names = (group_ids + patches * np.arange(count)[:, None]).flatten()[computed]
    names, group, sizes = np.unique(names, return_inverse=True, return_counts=True)
    per_tile, slots = np.bincount(names // patches, minlength=count), np.full(count * patches, len(sizes))
    slots[computed] = group
    work = np.append(1 / sizes, 0).astype(np.float32)[slots.reshape(count, patches)]
    slots = slots[last_computed(group_ids != REUSED)]
    batches: TileBatches | FrameBatches
    if (group_ids == REUSED).any():
        batches = FrameBatches.plan(per_tile.tolist(), [own[own < len(sizes)] for own in slots], embedded.device)
    else:
        batches = TileBatches.plan(sizes, per_tile[per_tile > 0], patches, embedded, graphs.config is not None)
    states = _group_means(embedded.flatten(0, 1), computed[group.argsort(kind="stable")], sizes)
    return Groups(states, batches, slots, work)


def _run_parts(
    layers: Iterable[nn.Module], parts: Sequence[Groups], depths: Collection[int], graphs: Graphs
) -> list[dict[int, Tensor]]:
    """The states of each part's groups."""
    found: dict[int, dict[int, Tensor]] = {}
    if isinstance(layers, FusedLayers):  # on a CPU, a part with `TileBatches` is a single tile
        tiles = {
            index: TileGroups(part.states, part.batches.biases[0])
            for index, part in enumerate(parts)
            if isinstance(part.batches, TileBatches)
        }
        found = dict(zip(tiles, layers.run_tiles([*tiles.values()], depths), strict=True)) if tiles else {}
    return [found.get(index) or _run(layers, part, depths, graphs) for index, part in enumerate(parts)]


def _run(layers: Iterable[nn.Module], part: Groups, depths: Collection[int], graphs: Graphs) -> dict[int, Tensor]:
    if part.batches is None:
        return dict.fromkeys(depths, part.states)
    graphs = UNCOMPILED if isinstance(part.batches, FrameBatches) else graphs
    states, found = part.states[None], {0: part.states} if 0 in depths else {}
    for depth, layer in enumerate(layers, 1):
        states = graphs.call(_run_layer, layer, states, part.batches)
        if depth in depths:
            found[depth] = states[0]
    return found


def _by_patch(states: Sequence[Tensor], parts: Sequence[Groups]) -> Tensor:
    """From the states of each part's groups to (tiles, patches, hidden)."""
    zeros = states[0].new_zeros(1, states[0].shape[1])
    firsts = np.cumsum([0, *(len(own) + 1 for own in states[:-1])])
    slots = np.concatenate([first + part.slots for first, part in zip(firsts, parts, strict=True)])
    table = torch.cat([rows for own in states for rows in (own, zeros)])
    return table.index_select(0, send(slots.flatten(), table.device)).unflatten(0, slots.shape)


def _run_layer(layer: nn.Module, states: Tensor, batches: TileBatches | FrameBatches) -> Tensor:
    return layer(states, None, tile_batches=batches)


def _group_means(states: Tensor, members: np.ndarray, sizes: np.ndarray) -> Tensor:
    """`members` lists the patches group by group. They are added in turn, since scattered sums vary on a GPU."""
    if sizes.max() == 1:
        return states.index_select(0, send(members, states.device))
    table = np.full((len(sizes), sizes.max()), len(states))  # the padding is a row of zeros
    table[length_mask(sizes, sizes.max())] = members
    padded, counts = pad(states, (0, 0, 0, 1)), send(sizes[:, None].clip(max=MOST_MEMBERS), states.device)
    first, *others = (padded.index_select(0, turn) for turn in send(table.T[:MOST_MEMBERS], states.device))
    return (sum(others, first.float()) / counts).to(states.dtype)
