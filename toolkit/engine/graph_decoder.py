"""The language model as compiled graphs, and when the engine takes them."""

from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.decoder.row_layers import RowShape, RowTensors, run_row
from leanvlm.models.decoder.slot_cache import SlotCache
from leanvlm.models.decoder.slot_pool import SlotPool
from leanvlm.models.graphs import Graphs
from leanvlm.models.pruning.single_row import AXES

from .decoders import TorchDecoder

COMPILED_ON = ("cuda", "xpu")  # by default
LONG_ANSWER = 512  # the least `max_new_tokens` for which to wait for the compiler: a few such answers make up for it


def gains_by_compiling(device: torch.device) -> bool:
    return device.type in COMPILED_ON and find_spec("triton") is not None


class GraphDecoder:
    """For one engine, whose running batch it holds."""

    def __init__(self, model: PrunedHead, graphs: Graphs) -> None:
        self.model, self.graphs, self.plain = model, graphs, TorchDecoder(model, is_stock=False)
        self.pool = SlotPool(model.get_decoder(), model.lm_head, graphs)

    def empty_cache(self) -> SlotCache:
        return self.plain.empty_cache()

    def new_batch(self, cache: SlotCache) -> SlotPool:
        self.pool.clear()
        self.pool.join(cache)
        return self.pool

    def prefill(
        self, cache: SlotCache, embeddings: Tensor, positions: Tensor | None, deepstack: Tensor | None
    ) -> Tensor:
        if positions is None or cache.lengths.any():
            return self.plain.prefill(cache, embeddings, positions, deepstack)
        count, spare = len(embeddings), self.graphs.padded(len(embeddings)) - len(embeddings)
        states, added = (None if one is None else pad(one, (0, 0, 0, spare))[None] for one in (embeddings, deepstack))
        assert states is not None
        record = pad(positions, (0, spare))  # of its fields, a pass without stages reads only the positions
        record = pad(record, (0, 0, AXES, 0)) if record.ndim == 2 else record.repeat(AXES, 1)
        shape = RowShape((None,) * len(cache.layers))
        outputs = run_row(self.pool.decoder, self.graphs, shape, RowTensors(states, record, added))
        for layer, (keys, values) in zip(cache.layers, outputs.keys_and_values, strict=True):
            vars(layer).update(keys=keys, values=values)
        return self.model.lm_head(outputs.states[:, count - 1]).float()

    def decode(self, cache: SlotPool, rows: Sequence[np.ndarray]) -> Tensor:
        return cache.step(rows)

    def free_memory(self) -> None:
        self.pool.buffers.clear()
        self.graphs.forget()
