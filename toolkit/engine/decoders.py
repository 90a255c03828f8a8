"""The language model as the engine's loop runs it: by its torch classes, or as a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from leanvlm.models.batching import pad_rows, send
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.decoder.pruning_decoder import linear_layers
from leanvlm.models.decoder.slot_cache import SlotCache
from leanvlm.models.kernels.int8 import is_int8
from leanvlm.models.pruning.settings import PruningSettings

from ..runtime.hardware import device_of


class BatchCache(Protocol):
    """The keys and values of rows that join and leave."""

    def advance(self, counts: Sequence[int]) -> None: ...
    def join(self, other: Any) -> None: ...
    def keep_rows(self, rows: Sequence[int]) -> None: ...


class RowCache(Protocol):
    """Those of one request, until it joins a batch."""

    positions: np.ndarray

    @property
    def nbytes(self) -> int: ...
    def shared(self) -> Self: ...
    def advance(self, counts: Sequence[int]) -> None: ...


class Decoder(Protocol):
    """Requests with equal decoders share a batch. Each kind has its own kind of cache."""

    def empty_cache(self) -> RowCache: ...

    def new_batch(self, cache: Any) -> BatchCache:
        """With this request's as its only row."""

    def prefill(self, cache: Any, embeddings: Tensor, positions: Tensor | None, deepstack: Tensor | None) -> Tensor:
        """The scores (1, vocabulary) after one row's new tokens. Without `positions`, they follow the cache's."""

    def decode(self, cache: Any, rows: Sequence[np.ndarray]) -> Tensor:
        """The scores after each token of each row: (tokens of all, vocabulary)."""


def has_own_kernels(model: PrunedHead, settings: PruningSettings) -> bool:
    """In half precision they round unlike the stock model, which method `none` must not."""
    return settings.prunes or (device_of(model).type == "cpu" and (model.dtype == torch.float32 or is_int8(model)))


class TorchDecoder(NamedTuple):
    model: PrunedHead
    is_stock: bool  # whether it has to round as the stock model does

    def empty_cache(self) -> SlotCache:
        return SlotCache.empty(self.model.config.text_config.num_hidden_layers, linear_layers(self.model.config))

    def new_batch(self, cache: SlotCache) -> SlotCache:
        return cache

    def prefill(
        self, cache: SlotCache, embeddings: Tensor, positions: Tensor | None, deepstack: Tensor | None
    ) -> Tensor:
        cache.is_stock = self.is_stock
        outputs = self.model.get_decoder()(
            cache=cache,
            inputs_embeds=embeddings[None],
            position_ids=None if positions is None else positions[..., None, :],
            deepstack_features=None if deepstack is None else deepstack[None],
        )
        return self.model.lm_head(outputs.last_hidden_state[:, -1]).float()

    def decode(self, cache: SlotCache, rows: Sequence[np.ndarray]) -> Tensor:
        cache.is_stock = self.is_stock
        ids, lengths = send(pad_rows(rows), device_of(self.model)), [*map(len, rows)]
        states = self.model.get_decoder()(cache=cache, input_ids=ids, row_lengths=lengths).last_hidden_state
        if min(lengths) < max(lengths):
            states = torch.cat([row[:length] for row, length in zip(states, lengths, strict=True)])
        return self.model.lm_head(states.flatten(0, -2)).float()
