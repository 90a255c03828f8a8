"""Long answers on a CPU without int8: torch starts them, and OpenVINO's graph takes over."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.decoder.slot_cache import SlotCache
from leanvlm.models.kernels.runtime import Runtime

from .decoders import TorchDecoder

if TYPE_CHECKING:
    from leanvlm.models.kernels.openvino.block_cache import BlockCache

TORCH_STEPS = 32  # they take about as long as building the graph, so a short answer does not wait for that


class MovingCache:
    """A batch's keys and values: in torch's layout at first, and then in the graph's."""

    def __init__(self, slots: SlotCache) -> None:
        self.held: SlotCache | BlockCache = slots
        self.steps = 0

    def advance(self, counts: Sequence[int]) -> None:
        self.held.advance(counts)
        self.steps += 1

    def join(self, other: SlotCache) -> None:
        if isinstance(self.held, SlotCache):
            self.held.join(other)
        else:
            self.held.join_slots(other)

    def keep_rows(self, rows: Sequence[int]) -> None:
        self.held.keep_rows(rows)


class ExactDecoder(NamedTuple):
    plain: TorchDecoder
    runtime: Runtime[PrunedHead]

    def empty_cache(self) -> SlotCache:
        return self.plain.empty_cache()

    def new_batch(self, cache: SlotCache) -> MovingCache:
        return MovingCache(cache)

    def prefill(
        self, cache: SlotCache, embeddings: Tensor, positions: Tensor | None, deepstack: Tensor | None
    ) -> Tensor:
        return self.plain.prefill(cache, embeddings, positions, deepstack)

    def decode(self, cache: MovingCache, rows: Sequence[np.ndarray]) -> Tensor:
        if isinstance(slots := cache.held, SlotCache):
            if cache.steps < self._torch_steps:
                return self.plain.decode(slots, rows)
            blocks = self.runtime.exact_steps.empty_cache()
            blocks.keep_rows([])
            blocks.join_slots(slots)
            cache.held = blocks
        assert not isinstance(cache.held, SlotCache)
        return self.runtime.exact_steps.decode(cache.held, rows)

    @property
    def _torch_steps(self) -> int:
        """In half precision the two round differently, and an answer must not depend on whether it is the first."""
        is_built = "exact_steps" in vars(self.runtime)
        return 0 if is_built and self.plain.model.dtype == torch.float32 else TORCH_STEPS
