"""The static cache whose layers differ in length.

It is transformers' own `StaticCache`, holding `LeanStaticLayer`s. A single row's prefill makes its keys and values
with all their slots, and any other prefill is copied here from a dynamic cache. A decoding step only writes in place.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicCache, StaticLayer, StaticSlidingWindowLayer

from ...utils.checks import InputError
from ..batching import rounded_up
from .pruned_cache import EMPTY, CacheMetadata, LeanCacheLayer, cannot_follow

SLOT_MULTIPLE = 128  # so that requests of similar length have the same shapes
FILLERS = EMPTY, 0, 0, 0  # of the free slots in `CacheMetadata.tensors`


def slots_for(filled: int, room: int) -> int:
    """For a layer that holds `filled` tokens, when `room` more may come."""
    return rounded_up(filled + max(1, room), SLOT_MULTIPLE)


def written_to(buffer: Tensor | None, values: Tensor, slots: int, filler: int = 0) -> Tensor:
    """`values` (batch, count) or (batch, heads, count, head_dim), padded or cut to `slots`.

    They go into `buffer` if it fits, because a CUDA graph is recorded anew for each new address.
    """
    dim = values.ndim // 2
    missing = slots - values.shape[dim]
    padded = (pad(values, [0, 0] * (dim - 1) + [0, missing], value=filler) if missing else values).contiguous()
    if buffer is not None and _kind(buffer) == _kind(padded):
        return buffer.copy_(padded)
    torch._dynamo.mark_static_address(padded)
    torch._dynamo.maybe_mark_dynamic(padded, dim)  # or each stage would recompile when its length first changes
    return padded


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class StaticStage:
    """Which tokens the layers of one stage hold. The counts are tensors, so that a step reads nothing on the host."""

    def __init__(self, metadata: CacheMetadata, max_cache_len: int) -> None:
        self.max_cache_len = max_cache_len
        self.filled, self.length = (metadata.columns.new_zeros(()) for _ in range(2))  # in slots; of the sequence
        torch._dynamo.mark_static_address(self.filled)
        torch._dynamo.mark_static_address(self.length)
        self.metadata: CacheMetadata  # with all slots, the free ones as `EMPTY`
        self.store(metadata)

    def store(self, metadata: CacheMetadata) -> None:
        """Hold these tokens, with room for the rest of `max_cache_len`. Trailing empty slots become part of it."""
        filled = metadata.used_width()
        slots = slots_for(filled, self.max_cache_len - metadata.length)
        buffers = self.metadata.tensors if hasattr(self, "metadata") else (None,) * 4
        columns, positions, starts, deltas = (
            written_to(buffer, tensor[:, :filled], slots, filler)
            for buffer, tensor, filler in zip(buffers, metadata.tensors, FILLERS, strict=True)
        )
        self.metadata = CacheMetadata(columns, positions, starts, deltas, metadata.length, True, metadata.renumbered)
        self.filled.fill_(filled)
        self.length.fill_(metadata.length)

    def stored(self, width: int | None = None) -> CacheMetadata:
        """A copy of the filled slots, as a dynamic cache has them; with a `width`, padded to it."""
        filled, length = int(self.filled), int(self.length)
        columns, positions, starts, deltas = (
            pad(tensor[:, :filled], (0, 0 if width is None else width - filled), value=filler)
            for tensor, filler in zip(self.metadata.tensors, FILLERS, strict=True)
        )
        return CacheMetadata(columns, positions, starts, deltas, length, True, self.metadata.renumbered)

    def append(self, tensors: Sequence[Tensor]) -> None:
        """Add the `CacheMetadata.tensors` of a step's tokens."""
        count = tensors[0].shape[1]
        self.filled.add_(count)
        self.length.add_(count)
        slots = self.last_slots(count)
        for buffer, tensor in zip(self.metadata.tensors, tensors, strict=True):
            buffer.index_copy_(1, slots, tensor.to(buffer.dtype))

    def last_slots(self, count: int) -> Tensor:
        return self.filled + torch.arange(-count, 0, device=self.filled.device)


class LeanStaticLayer(StaticLayer):
    """The keys and values of the tokens that one layer saw, and room for those to come.

    `max_cache_len` and `get_seq_length` count the whole sequence, with the tokens that were pruned.
    """

    keys: Tensor
    values: Tensor
    supports_early_init = False

    def __init__(self, max_cache_len: int) -> None:
        super().__init__(max_cache_len)
        self.stage: StaticStage  # once it `is_initialized`
        self.starts_stage = False  # the first layer of a stage keeps `stage` up to date for all

    def store(self, layer: LeanCacheLayer, stage: StaticStage, starts_stage: bool) -> None:
        self.stage, self.starts_stage, self.is_initialized = stage, starts_stage, True
        self._write(*keys_and_values(layer))

    def _write(self, keys: Tensor, values: Tensor) -> None:
        slots, self.batch_size, self.device = self.stage.metadata.columns.shape[1], len(keys), keys.device
        self.keys, self.values = written_to(self.keys, keys, slots), written_to(self.values, values, slots)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Write the tokens that were last appended to `stage`."""
        slots = self.stage.last_slots(key_states.shape[2]).to(key_states.device)
        self.keys.index_copy_(2, slots, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, slots, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> int:
        """A tensor, as in `StaticLayer`."""
        return self.stage.length if self.is_initialized else 0  # type: ignore[return-value]

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` columns of the sequence, however many of them this layer holds."""
        if tokens_to_remove > 0:
            raise InputError(f"crop takes minus the number of tokens to remove; got {tokens_to_remove}.")
        if tokens_to_remove == 0 or not self.is_initialized:
            return
        if self.starts_stage:
            metadata = self.stage.stored()
            self.stage.store(metadata.cut_at(max(0, metadata.length + int(tokens_to_remove))))
        if self.stage.metadata.length == 0:
            self.reset()
        elif (slots := self.stage.metadata.columns.shape[1]) != self.keys.shape[2]:  # pruned tokens left too
            self._write(self.keys[:, :, :slots], self.values[:, :, :slots])

    def reset(self) -> None:
        """The buffers stay, for a next prompt that needs the same shapes."""
        self.is_initialized = False

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self.is_initialized:
            for tensor in (self.keys, self.values, *(self.stage.metadata.tensors if self.starts_stage else ())):
                tensor.copy_(tensor[beam_idx.to(tensor.device)])


def keys_and_values(layer: LeanCacheLayer | StaticLayer) -> tuple[Tensor, Tensor]:
    return attrgetter("keys", "values")(layer)


def static_layers(cache: Cache | None) -> list[LeanStaticLayer]:
    """Empty unless the cache has our static layers."""
    return [layer for layer in getattr(cache, "layers", ()) if isinstance(layer, LeanStaticLayer)]


def cache_obstacle(cache: Cache) -> str | None:
    """Why a static cache cannot get our layers, if it cannot."""
    kinds = (StaticLayer, StaticSlidingWindowLayer, LeanStaticLayer)
    if cache.offloading or any(type(layer) not in kinds for layer in cache.layers):
        return cannot_follow(cache)
    if not static_layers(cache) and cache.get_seq_length() > 0:
        return (
            "This StaticCache was filled without pruning, so it has no record of its tokens. "
            "Start from an empty one, or use the default DynamicCache."
        )
    return None


def adopt_static(cache: Cache) -> None:
    """Give a `StaticCache` our layers, unless it has them."""
    if not static_layers(cache):
        cache.layers[:] = [LeanStaticLayer(cache.get_max_length()) for _ in cache.layers]


def to_dynamic(layers: Sequence[LeanStaticLayer]) -> DynamicCache:
    """What they hold, for a prefill to add to."""
    cache = DynamicCache()
    for index, static in enumerate(layers if layers[0].is_initialized else ()):
        layer = LeanCacheLayer()
        if static.starts_stage:  # a dynamic layer 0 is as long as the sequence
            metadata = static.stage.stored(int(static.stage.length) if index == 0 else None)
        width = metadata.columns.shape[1]
        layer.lazy_initialization(static.keys, static.values)
        layer.keys, layer.values = (pad(one, (0, 0, 0, width - one.shape[2])) for one in keys_and_values(static))
        layer.metadata, layer.starts_stage = metadata, static.starts_stage
        cache.layers.append(layer)
    return cache


def move_to_static(cache: Cache, layers: Sequence[LeanStaticLayer]) -> None:
    """Empty a pruned dynamic cache into `layers`, one by one, so that the two are never whole at once."""
    for index, (layer, static) in enumerate(zip(cache.layers, layers, strict=True)):
        assert isinstance(layer, LeanCacheLayer) and layer.metadata is not None
        # Layer 1 starts a stage only if tokens left before layer 0. Here it always does, so one graph serves both.
        if starts_stage := layer.starts_stage or index == 1:
            if static.starts_stage and static.stage.filled.device == layer.metadata.columns.device:
                stage = static.stage
                stage.store(layer.metadata)
            else:
                stage = StaticStage(layer.metadata, static.max_cache_len)
        static.store(layer, stage, starts_stage)
        layer.keys = layer.values = None
