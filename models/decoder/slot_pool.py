"""Decoding steps of fixed shapes, on a KV cache that keeps its addresses while rows join and leave."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batching import length_mask, send
from ..graphs import Graphs
from .lean_block import Turn, normalized
from .slot_cache import SlotCache
from .step_attention import attend_by_key_head

LEAST_SLOTS = 256


class SlotPool:
    """The running batch. Its rows fill the first places of the buffers, which grow as needed and serve later batches.

    Attributes:
        lengths: (layers, places), as `positions` is. They mean what they do in a `SlotCache`.
        places: Of each row.
    """

    def __init__(self, decoder: Any, head: nn.Module, graphs: Graphs) -> None:
        self.decoder, self.head, self.graphs = decoder, head, graphs
        self.buffers = list[Tensor]()  # each layer's keys, then its values: (places, heads, slots, head_dim)
        self.clear()

    def clear(self) -> None:
        self.lengths = self.positions = np.zeros((self.decoder.config.num_hidden_layers, 0), int)
        self.places = list[int]()

    def advance(self, counts: Sequence[int]) -> None:
        by_place = np.array(counts)[np.argsort(self.places)]
        self.lengths, self.positions = self.lengths + by_place, self.positions + by_place

    def join(self, other: SlotCache) -> None:
        """Of one row. Its place is wiped first: a mask would not hide an infinity that an earlier row has left."""
        place, lengths = len(self.places), np.hstack([self.lengths, other.lengths])
        new = [part for layer in other.layers for part in attrgetter("keys", "values")(layer)]
        self._make_room(place + 1, lengths.max(1), new)
        counts = other.lengths.repeat(2).tolist()
        torch._foreach_zero_([buffer[place] for buffer in self.buffers])
        torch._foreach_copy_(
            [buffer[place, :, :count] for buffer, count in zip(self.buffers, counts, strict=True)],
            [part[0, :, :count] for part, count in zip(new, counts, strict=True)],
        )
        self.lengths, self.positions = lengths, np.hstack([self.positions, other.positions])
        self.places.append(place)

    def keep_rows(self, rows: Sequence[int]) -> None:
        """The last rows move to the places that have become free."""
        sources = [self.places[row] for row in rows]
        free = iter(sorted({*range(len(rows))} - {*sources}))
        self.places = [place if place < len(rows) else next(free) for place in sources]
        for source, place in zip(sources, self.places, strict=True):
            if source != place:
                torch._foreach_copy_([one[place] for one in self.buffers], [one[source] for one in self.buffers])
        by_place = np.array(sources)[np.argsort(self.places)]
        self.lengths, self.positions = self.lengths[:, by_place], self.positions[:, by_place]

    def step(self, rows: Sequence[np.ndarray]) -> Tensor:
        """The scores after each token of each row: (tokens of all, vocabulary)."""
        counts = np.array([*map(len, rows)])
        batch, width, used = _power_of_two(len(rows)), _power_of_two(counts.max()), len(rows)
        self._make_room(used, self.lengths.max(1) + width, self.buffers)
        changes = (np.diff(self.lengths, axis=0) != 0) | (np.diff(self.positions, axis=0) != 0)
        starts = [0, *(np.flatnonzero(changes.any(1)) + 1).tolist()]
        spans = [_slots_for(self.lengths[layer].max() + width) for layer in starts]
        table = np.zeros((1 + 2 * len(starts), batch, width), int)  # the ids; each stage's slots, then its positions
        table[1::2, :used], table[2::2, :used] = self.lengths[starts, :, None], self.positions[starts, :, None]
        table[1:] += np.arange(width)
        for place, row in zip(self.places, rows, strict=True):
            table[0, place, : len(row)] = row
        run, device = partial(self._run, dict(zip(starts, spans, strict=True))), self.buffers[0].device
        layout = tuple((one.data_ptr(), one.shape) for one in self.buffers)
        scores = self.graphs.replay(("step", *starts, *spans, layout), run, send(table, device))
        wanted = (width * np.array(self.places)[:, None] + np.arange(width))[length_mask(counts, width)]
        return scores[: len(wanted)] if (wanted == np.arange(len(wanted))).all() else scores[send(wanted, device)]

    def _run(self, spans: dict[int, int], table: Tensor) -> Tensor:
        decoder, call, stages = self.decoder, self.graphs.call, iter(table[1:].split(2))
        states = decoder.embed_tokens(table[0])
        for index, (keys, values) in enumerate(zip(self.buffers[::2], self.buffers[1::2], strict=True)):
            if index in spans:
                stage = call(_enter_stage, decoder.rotary_emb, states, next(stages), spans[index])
            states = call(_run_layer, decoder.layers[index], states, *stage, keys, values)
        return call(_scores, decoder.norm, self.head, states)

    def _make_room(self, rows: int, lengths: np.ndarray, like: Sequence[Tensor]) -> None:
        """New buffers fit this batch, so a long row makes them long only until a large batch needs more rows."""
        batch, slots = _power_of_two(rows), [*map(_slots_for, lengths.repeat(2))]
        pairs = zip(self.buffers, slots, strict=False)
        if len(self.buffers) == len(slots) and all(len(one) >= batch and one.shape[2] >= own for one, own in pairs):
            return
        used = len(self.places)
        for index, (part, count) in enumerate(zip(like, slots, strict=True)):  # only one is held twice
            new = part.new_zeros(batch, part.shape[1], count, part.shape[3])
            if used:
                kept = min(count, self.buffers[index].shape[2])
                new[:used, :, :kept] = self.buffers[index][:used, :, :kept]
            self.buffers[index : index + 1] = [new]


def _power_of_two(count: int) -> int:
    return 1 << (int(count) - 1).bit_length()


def _slots_for(length: int) -> int:
    return max(LEAST_SLOTS, _power_of_two(length))


def _enter_stage(rotary: Any, states: Tensor, table: Tensor, span: int) -> tuple[Turn, Tensor, Tensor]:
    """The rotation, the new tokens' slots, and their mask over the first `span` slots."""
    hidden = torch.arange(span, device=table.device) > table[0, :, None, :, None]
    mask = states.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    return Turn.of(*rotary(states, table[1])), table[0].clone(), mask


def _run_layer(
    layer: Any, states: Tensor, turn: Turn, slots: Tensor, mask: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    return layer(states, turn=turn, attend=partial(_attend, layer.self_attn, slots, mask, (keys, values)))


def _attend(attention: Any, slots: Tensor, mask: Tensor, buffers: Sequence[Tensor], *heads: Tensor) -> Tensor:
    rows = torch.arange(len(slots), device=slots.device)[:, None]
    for buffer, new in zip(buffers, heads[1:], strict=True):
        buffer[rows, :, slots] = new.transpose(1, 2)
    keys, values = (buffer[: mask.shape[0], :, : mask.shape[3]] for buffer in buffers)
    return attend_by_key_head(heads[0], keys, values, mask, attention.scaling)


def _scores(norm: nn.Module, head: nn.Module, states: Tensor) -> Tensor:
    return head(normalized(norm, states)).flatten(0, 1).float()
