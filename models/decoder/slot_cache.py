"""The KV cache of a batch that rows join and leave between steps.

Each row's tokens fill the first slots of each layer. Their counts and next positions stay on the host, so taking back
a rejected draft costs nothing.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from ..batching import send
from .pruned_cache import SPARE_SLOTS, CacheMetadata, LeanCacheLayer

FLASH = "flash"  # in the name of each attention implementation that takes a 2-D mask


class SlotCache(Cache):
    """`lengths` and `positions` are (layers, rows). A forward pass only writes; `advance` makes its tokens count."""

    def __init__(self, layers: Sequence[Any], lengths: np.ndarray, positions: np.ndarray) -> None:
        super().__init__(layers=[*layers])
        self.lengths, self.positions = lengths, positions
        self.is_stock = True  # whether a pass on it has to round as the stock model does
        self._slots: Tensor | None = None  # where this stage's new tokens go, if the rows differ in length

    @classmethod
    def empty(cls, depth: int, linear: Sequence[int]) -> Self:
        """For one row. The `linear` layers have a recurrent state."""
        layers = [LinearAttentionLayer() if index in linear else DynamicLayer() for index in range(depth)]
        return cls(layers, np.zeros((depth, 1), int), np.zeros((depth, 1), int))

    @classmethod
    def of_pruned(cls, cache: Cache) -> Self:
        """From the prefill of one row."""
        layers, known = [], dict[CacheMetadata, tuple[int, int]]()
        for own in cast(list[LeanCacheLayer], cache.layers):
            if (metadata := cast(CacheMetadata, own.metadata)) not in known:
                known[metadata] = metadata.ends or (metadata.used_width(), int(metadata.next_position(None)))
            layers.append((_holding(own, _tensors(own)), *known[metadata]))
        held, lengths, positions = zip(*layers, strict=True)
        return cls(held, np.array(lengths)[:, None], np.array(positions)[:, None])

    @property
    def nbytes(self) -> int:
        """Of the first row's filled slots."""
        size = 0
        for layer, length in zip(self.layers, self.lengths[:, 0], strict=True):
            is_linear = isinstance(layer, LinearAttentionLayer)
            size += sum((part[0] if is_linear else part[0, :, :length]).nbytes for part in _tensors(layer))
        return size

    def shared(self) -> "SlotCache":
        """A second cache on the tensors of a single pass. They have no free slot, so neither cache writes to them."""
        return SlotCache([*map(copy, self.layers)], self.lengths, self.positions)

    def advance(self, counts: Sequence[int]) -> None:
        """Keep so many of each row's tokens from the last pass."""
        self.lengths, self.positions = self.lengths + counts, self.positions + counts

    def join(self, other: "SlotCache") -> None:
        """Its rows come after these."""
        self.lengths = np.hstack([self.lengths, other.lengths])
        self.positions = np.hstack([self.positions, other.positions])
        self._rebuild(lambda index: [_tensors(self.layers[index]), _tensors(other.layers[index])])

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.lengths, self.positions = self.lengths[:, rows], self.positions[:, rows]
        self._rebuild(lambda index: [[part[row, None] for part in _tensors(self.layers[index])] for row in rows])

    def _rebuild(self, batches_of: Callable[[int], list[list[Tensor]]]) -> None:
        """Layer by layer, so that only one is held twice."""
        for index, layer in enumerate(self.layers):
            by_tensor: list[Sequence[Tensor]] = [*zip(*batches_of(index), strict=True)]
            if not isinstance(layer, LinearAttentionLayer):
                slots = int(self.lengths[index].max()) + SPARE_SLOTS
                by_tensor = [[with_slots(part, slots) for part in parts] for parts in by_tensor]
            self.layers[index] = _holding(layer, [torch.cat([*parts]) for parts in by_tensor])

    def starts_stage(self, layer: int) -> bool:
        """Whether the layer's mask or positions differ from those of the layer before."""
        return layer == 0 or any((own[layer] != own[layer - 1]).any() for own in (self.lengths, self.positions))

    def next_positions(self, layer: int, states: Tensor) -> Tensor:
        return send(self.positions[layer, :, None] + np.arange(states.shape[1]), states.device)

    def enter_stage(self, layer: int, states: Tensor, attention: str) -> Tensor | None:
        """Prepare to write `states` (rows, width, hidden), and give their mask as this `attention` takes it."""
        lengths, width = self.lengths[layer], states.shape[1]
        is_even = bool((lengths == lengths[0]).all())
        self._slots = None
        if is_even and attention != "eager" and (width == 1 or lengths[0] == 0 or FLASH in attention):
            return None
        slots = send(lengths[:, None] + np.arange(width), states.device)
        self._slots = None if is_even else slots
        visible = torch.arange(lengths.max() + width, device=states.device) <= slots[:, None, :, None]
        if attention == "eager":
            return states.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(states.dtype).min)
        return visible[:, 0, 0] if FLASH in attention else visible

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        layer, start = cast(DynamicLayer, self.layers[layer_idx]), int(self.lengths[layer_idx].max())
        if start == 0:
            layer.keys, layer.values = key_states.contiguous(), value_states.contiguous()
            return layer.keys, layer.values
        end, (keys, values) = start + key_states.shape[2], _tensors(layer)
        if end > keys.shape[2]:
            layer.keys, layer.values = keys, values = [with_slots(part, end + SPARE_SLOTS) for part in (keys, values)]
        for held, new in ((keys, key_states), (values, value_states)):
            if self._slots is None:
                held[:, :, start:end] = new
            else:
                held.scatter_(2, self._slots.to(new.device)[:, None, :, None].expand_as(new), new)
        return keys[:, :, :end], values[:, :, :end]


def with_slots(part: Tensor, slots: int) -> Tensor:
    """Keys or values, cut or padded."""
    return part[:, :, :slots] if slots <= part.shape[2] else pad(part, (0, 0, 0, slots - part.shape[2]))


def _tensors(layer: Any) -> list[Tensor]:
    is_linear = isinstance(layer, LinearAttentionLayer)
    return [layer.conv_states[0], layer.recurrent_states[0]] if is_linear else [layer.keys, layer.values]


def _holding(like: object, tensors: Sequence[Tensor]) -> DynamicLayer | LinearAttentionLayer:
    if isinstance(like, LinearAttentionLayer):
        linear = LinearAttentionLayer()
        linear.update_conv_state(tensors[0])
        linear.update_recurrent_state(tensors[1])
        return linear
    layer = DynamicLayer()
    layer.keys, layer.values = tensors
    return layer
