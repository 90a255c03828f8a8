"""The cache whose layers differ in length.

It is transformers' own `DynamicCache`, holding `LeanCacheLayer`s. All that decoding needs lives in the layers, so a
cache that the caller made works too, and so does everything that `Cache` hands on to its layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from ...utils.checks import InputError

EMPTY = -1
SPARE_SLOTS = 128
FEW_VALUES = 1 << 14  # so many keys are copied sooner than spare slots are written
CANNOT_GO_BACK = "The recurrent state of linear attention keeps no earlier values, so this cache cannot be cropped."


@dataclass(frozen=True, eq=False)
class CacheMetadata:
    """Which tokens a layer holds. The layers of one stage share one of these."""

    columns: Tensor  # (batch, slots), in the whole sequence; EMPTY on padding
    positions: Tensor  # (batch, slots)
    image_start: Tensor  # (batch, slots), the column where the images pruned with a token begin, or else its own
    position_delta: Tensor  # (batch, slots), the count of tokens less the position; mRoPE and early pruning raise it
    length: int  # of the whole sequence
    has_empty: bool  # false only if it is known on the host that no slot is empty
    renumbered: bool = False
    ends: tuple[int, int] | None = None  # of a single row, `used_width` and `next_position` if the host knows them

    @classmethod
    def unpruned(
        cls, start: int, positions: Tensor, real: Tensor | None, position_delta: Tensor | int = 0
    ) -> "CacheMetadata":
        """One slot for each column from `start` on."""
        length = start + positions.shape[1]
        columns = torch.arange(start, length, device=positions.device).expand_as(positions)
        if real is not None:
            columns = columns.masked_fill(~real, EMPTY)
        return cls(columns, positions, columns, torch.zeros_like(columns) + position_delta, length, real is not None)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.columns, self.positions, self.image_start, self.position_delta

    def map(self, change: Callable[[Tensor], Tensor]) -> "CacheMetadata":
        columns, positions, starts, deltas = map(change, self.tensors)
        return CacheMetadata(columns, positions, starts, deltas, self.length, self.has_empty, self.renumbered)

    def followed_by(self, new: "CacheMetadata") -> "CacheMetadata":
        columns, positions, starts, deltas = map(torch.hstack, zip(self.tensors, new.tensors, strict=True))
        has_empty, renumbered = self.has_empty or new.has_empty, self.renumbered or new.renumbered
        return CacheMetadata(columns, positions, starts, deltas, new.length, has_empty, renumbered)

    def visible(self, attention_mask: Tensor | None) -> Tensor:
        """The slots to attend to, (batch, slots). The caller's mask may hide tokens that it showed before."""
        filled = self.columns != EMPTY
        return filled if attention_mask is None else filled & attention_mask.gather(1, self.columns.clamp(min=0))

    def next_position(self, attention_mask: Tensor | None) -> Tensor:
        """The position that follows the visible tokens, (batch, 1)."""
        return (self.positions + 1).masked_fill(~self.visible(attention_mask), 0).amax(1, keepdim=True)

    def next_position_delta(self, attention_mask: Tensor | None) -> Tensor:
        """The `position_delta` of the tokens that follow the visible ones, (batch, 1)."""
        last = self.columns.masked_fill(~self.visible(attention_mask), EMPTY).argmax(1, keepdim=True)
        return self.position_delta.gather(1, last)

    def used_width(self) -> int:
        """The number of slots up to the last that any row fills."""
        if self.ends is not None:
            return self.ends[0]
        return int(((self.columns != EMPTY).any(0).flip(0).cumsum(0) > 0).sum())

    def cut_at(self, length: int) -> "CacheMetadata":
        """What is left of the first `length` columns."""
        if ((self.image_start < length) & (self.columns >= length)).any():
            raise InputError(
                f"The cache cannot be cropped to {length} tokens: that cuts through images that were pruned together. "
                "Crop to before the first of them or to after the last."
            )
        cut = replace(self, columns=self.columns.masked_fill(self.columns >= length, EMPTY), length=length, ends=None)
        # A full-length layer tells `generate` how many tokens were processed.
        width = length if self.columns.shape[1] == self.length else cut.used_width()
        cut = cut.map(lambda tensor: tensor[:, :width])
        return replace(cut, has_empty=bool((cut.columns == EMPTY).any()))


class LeanCacheLayer(DynamicLayer):
    """The keys and values of the tokens that one layer saw, and which tokens those were."""

    def __init__(self) -> None:
        super().__init__()
        self.metadata: CacheMetadata | None = None
        self.starts_stage = False  # whether `metadata` may differ from those of the layer before
        self._buffers: tuple[Tensor, ...] = ()  # of which `keys` and `values` may be the start

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """On a CPU, a step writes into spare slots. Copying the whole cache would take a tenth of its time, or more."""
        is_large = self.keys is not None and key_states.is_cpu and self.keys.numel() > FEW_VALUES
        is_step = (
            is_large and key_states.shape[2] < SPARE_SLOTS and key_states.dtype == getattr(self.keys, "dtype", None)
        )
        if not is_step or torch.is_grad_enabled() or torch.compiler.is_compiling():
            self._buffers = ()
            return super().update(key_states, value_states, *args, **kwargs)
        past, new = self.get_seq_length(), (key_states, value_states)
        held, length = attrgetter("keys", "values")(self), past + key_states.shape[2]
        if not self._buffers or not all(map(partial(_has_room, length), self._buffers, held)):
            self._buffers = tuple(pad(part, (0, 0, 0, SPARE_SLOTS)).contiguous() for part in held)
        for buffer, states in zip(self._buffers, new, strict=True):
            buffer[:, :, past:length] = states
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        return self.keys, self.values

    def take_over(self, old: object, metadata: CacheMetadata) -> None:
        """Hold what a stock layer holds."""
        self.hold(*attrgetter("keys", "values")(old), metadata=metadata)

    def hold(self, keys: Tensor, values: Tensor, *, metadata: CacheMetadata) -> None:
        self.keys, self.values, self.metadata = keys, values, metadata
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def __getstate__(self) -> dict[str, object]:
        """A copy may share `keys` and `values`, so from now on neither layer writes to their memory."""
        self._buffers = ()
        return vars(self)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` columns of the sequence, however many of them this layer holds."""
        if self.metadata is None or tokens_to_remove >= 0:
            super().crop(tokens_to_remove)
            return
        self.metadata = self.metadata.cut_at(max(0, self.metadata.length + int(tokens_to_remove)))
        super().crop(self.metadata.columns.shape[1] - self.get_seq_length())
        if self.get_seq_length() == 0:
            self.reset()

    def reset(self) -> None:
        super().reset()
        self.metadata, self._buffers = None, ()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        self._change_rows(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._change_rows(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._change_rows(lambda tensor: tensor[indices, ...])

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.metadata is not None:
            self.metadata = self.metadata.map(change)


class LeanLinearCacheLayer(LeanCacheLayer, LinearAttentionLayer):  # type: ignore[misc]
    """The state of a layer with linear attention. Its keys and values have no size, and only count the slots."""

    is_croppable = is_compileable = supports_early_init = False

    def __init__(self) -> None:
        LeanCacheLayer.__init__(self)
        LinearAttentionLayer.__init__(self)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        kind: Any = DynamicLayer if keys_and_values else LinearAttentionLayer
        kind.lazy_initialization(self, *keys_and_values, **states)

    def count(self, tokens: Tensor) -> None:
        """Add a slot for each of (batch, length, ...)."""
        self.keys = self.values = tokens.new_empty(len(tokens), 1, self.get_seq_length() + tokens.shape[1], 0)
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self.keys.shape[2] if self.is_initialized and self.keys is not None else 0

    def take_over(self, old: object, metadata: CacheMetadata) -> None:
        vars(self).update(vars(old), is_initialized=False, metadata=metadata)
        self.count(metadata.columns)

    def select_rows(self, indices: Tensor) -> LinearAttentionLayer:
        """A stock layer with a copy of these rows' state."""
        part = LinearAttentionLayer()
        if (window := self.conv_states[0]) is not None and (state := self.recurrent_states[0]) is not None:
            part.update_conv_state(window[indices])
            part.update_recurrent_state(state[indices])
        return part

    def put_rows(self, indices: Tensor, part: LinearAttentionLayer, batch: int) -> None:
        """The reverse of `select_rows`. In a new layer, the other rows of the `batch` start from zeros."""
        window, state = cast(tuple[Tensor, Tensor], (part.conv_states[0], part.recurrent_states[0]))
        if not self.has_previous_state[0]:
            self.update_conv_state(window.new_zeros(batch, *window.shape[1:]))
            self.update_recurrent_state(state.new_zeros(batch, *state.shape[1:]))
        cast(Tensor, self.conv_states[0]).index_copy_(0, indices, window)
        cast(Tensor, self.recurrent_states[0]).index_copy_(0, indices, state)

    def crop(self, tokens_to_remove: int) -> None:
        length = self.metadata.length if self.metadata else self.get_seq_length()
        if -tokens_to_remove >= length:
            self.reset()
        elif tokens_to_remove < 0 or 0 < tokens_to_remove < length:
            raise InputError(f"{CANNOT_GO_BACK} Keep a deepcopy of it from the point to return to.")

    def activate_past_recording(self, *args: object, **kwargs: object) -> None:
        raise InputError(f"{CANNOT_GO_BACK} Keep a deepcopy of it from the point to return to.")

    def reset(self) -> None:
        vars(self).update(vars(type(self)()))

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._change_rows(change)
        for states in (self.conv_states, self.recurrent_states):
            states[0] = None if states[0] is None else change(states[0])


def _has_room(length: int, buffer: Tensor, held: Tensor) -> bool:
    """Whether `held` is still the start of `buffer`, and that can take `length` tokens."""
    is_start = (held.data_ptr(), held.stride(), len(held)) == (buffer.data_ptr(), buffer.stride(), len(buffer))
    return is_start and length <= buffer.shape[2] and buffer.is_inference() == torch.is_inference_mode_enabled()


def lean_layer(cache: Cache | None, index: int) -> LeanCacheLayer | None:
    layers = getattr(cache, "layers", ())
    return layers[index] if layers and isinstance(layers[index], LeanCacheLayer) else None


def is_pruned(cache: Cache | None) -> bool:
    return (first := lean_layer(cache, 0)) is not None and first.metadata is not None


def is_dynamic(cache: Cache | None) -> bool:
    """Whether our layers can take the place of the cache's own."""
    return isinstance(cache, DynamicCache) and all(map(_is_replaceable, cache.layers)) and not cache.offloading


def _is_replaceable(layer: object) -> bool:
    if type(layer) is LinearAttentionLayer:
        return not layer.record_past
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, LeanCacheLayer, LeanLinearCacheLayer)


def cached_tokens(cache: Cache | None) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def cached_rows(cache: Cache) -> int:
    return next((len(keys) for layer in cache.layers if (keys := getattr(layer, "keys", None)) is not None), 0)


def require_dynamic(cache: Cache) -> None:
    if not is_dynamic(cache):
        raise InputError(cannot_follow(cache))


def cannot_follow(cache: Cache) -> str:
    kind = "an offloaded cache" if getattr(cache, "offloading", False) else f"this {type(cache).__name__}"
    return (
        f"Pruning gives the cache's layers different lengths, which {kind} cannot follow. "
        'Use a plain DynamicCache or StaticCache, or pruning={"method": "none"}.'
    )


def adopt(cache: Cache, depth: int, metadata: CacheMetadata | None) -> None:
    """Give an unpruned cache our layers. `metadata` describes what it holds already."""
    linear = {index for index, old in enumerate(cache.layers) if isinstance(old, LinearAttentionLayer)}
    layers = [LeanLinearCacheLayer() if index in linear else LeanCacheLayer() for index in range(depth)]
    if metadata is not None:
        if any(cache.get_seq_length(index) != metadata.length for index in range(depth)):
            raise InputError("The cache's layers differ in length, but it has no record of why. Copy it with deepcopy.")
        for layer, old in zip(layers, cache.layers, strict=True):
            layer.take_over(old, metadata)
    cache.layers[:] = layers
