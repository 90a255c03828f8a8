"""Running a Llama language model's graphs. A step wakes none of torch's threads, which would compete."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .block_cache import BLOCK, BlockCache
from .compiling import compiled
from .decoder_graph import layer_weights, prefill_graph, step_graph
from .library import ov
from .nodes import exact_weight
from .step_weights import StepWeights


class CompiledSteps:
    """For one thread at a time."""

    def __init__(self, decoder: Any, head: nn.Linear, graph: ov.CompiledModel) -> None:
        self.decoder, self.steps = decoder, CachingGraph(graph, decoder.rotary_emb)
        # `stored_weight` shares their memory.
        self._weights = [one.detach() for one in (*decoder.parameters(), head.weight)]

    def empty_cache(self) -> BlockCache:
        shape = 0, self.decoder.config.num_key_value_heads, BLOCK, self.decoder.config.head_dim
        return BlockCache([np.zeros(shape, f"float{port.element_type.bitwidth}") for port in self.steps.ports])

    def decode(self, cache: BlockCache, rows: Sequence[np.ndarray]) -> Tensor:
        """The scores after each token of each row."""
        positions = np.concatenate(
            [first + np.arange(len(row)) for first, row in zip(cache.positions, rows, strict=True)]
        )
        embeddings = torch.stack([self.decoder.embed_tokens.weight[token] for row in rows for token in row])
        return self.steps.run(cache, embeddings, positions, [*map(len, rows)])


class ExactSteps(CompiledSteps):
    """With the weights as they are, and all else in float32."""

    def __init__(self, decoder: Any, head: nn.Linear) -> None:
        weights = starmap(exact_weight, [*layer_weights(decoder), (head.weight,)])
        super().__init__(decoder, head, compiled(step_graph(decoder, weights), torch.float32, "f32"))


class CompiledDecoder(CompiledSteps):
    """Its steps have weights in int8, and it runs the prefill too."""

    def __init__(self, decoder: Any, head: nn.Linear) -> None:
        dtype, self._int8 = head.weight.dtype, StepWeights([*layer_weights(decoder), (head.weight,)])
        super().__init__(decoder, head, compiled(step_graph(decoder, self._int8.nodes()), dtype))
        self._int8.stored.release()
        self._is_packed = False
        self.prompts = CachingGraph(compiled(prefill_graph(decoder), dtype), decoder.rotary_emb)

    def new_batch(self, cache: BlockCache) -> BlockCache:
        return cache

    def prefill(
        self, cache: BlockCache, embeddings: Tensor, positions: Tensor | None, deepstack: Tensor | None
    ) -> Tensor:
        """The scores (1, vocabulary) after one row's new tokens. No model with a graph has a `deepstack`."""
        self._pack_steps()
        places = cache.positions + np.arange(len(embeddings)) if positions is None else positions.numpy()
        if count := len(places) - 1:
            self.prompts.run(cache, embeddings[:-1], places[:-1], [count])
        cache.advance([count])
        scores = self.steps.run(cache, embeddings[-1:], places[-1:], [1])
        cache.advance([-count])
        return scores

    def _pack_steps(self) -> None:
        """For a moment their weights are held twice. The encoder is done by now, and the prefill has packed nothing."""
        if not self._is_packed:
            self.decode(self.empty_cache(), [np.zeros(1, int)])
            self._int8.stored.release()
            self._is_packed = True


class CachingGraph:
    def __init__(self, graph: ov.CompiledModel, rotary: Any) -> None:
        self.request = graph.create_infer_request()
        self.ports = [one for one in graph.inputs if "_cache." in one.any_name]
        self.frequencies, self.scale = rotary.inv_freq.float().repeat(2).numpy(), np.float32(rotary.attention_scaling)

    def run(self, cache: BlockCache, embeddings: Tensor, positions: np.ndarray, counts: Sequence[int]) -> Tensor:
        angles = positions.astype(np.float32)[:, None, None, None] * self.frequencies
        inputs = {"states": embeddings.float().numpy()[:, None], "cos": self.scale * np.cos(angles)}
        inputs |= {"sin": self.scale * np.sin(angles)} | cache.layout(counts)
        for port, pool in zip(self.ports, cache.pools, strict=True):
            self.request.set_tensor(port, ov.Tensor(pool, ov.Shape(pool.shape), port.element_type))
        return torch.from_numpy(self.request.infer(inputs)[0]).flatten(0, -2)
