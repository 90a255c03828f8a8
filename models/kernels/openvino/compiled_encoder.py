"""A vision encoder's layers that run each tile through one graph."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from ...vision.group_encoding import FusedLayers, TileGroups
from .compiling import exported_once, graph_dtype, imported
from .encoder_graph import encoder_graph
from .library import ov
from .nodes import shared_tensor
from .store import Stored

GROUPS = 32  # a tile is padded to a multiple of this, since each new length takes kernels of its own
HIDDEN = -1e9  # the bias on padding
STREAMS = 2  # tiles that run side by side. Threads that share a tile wait for each other after every operation


class CompiledLayers(FusedLayers):
    """For one thread at a time."""

    def __init__(self, layers: Iterable[nn.Module], config: PreTrainedConfig) -> None:
        super().__init__(layers)
        self.config, self._dtype = config, graph_dtype(next(self.parameters()).dtype)
        self._graphs: dict[int, ov.CompiledModel] = {}  # by their number of streams

    @cached_property
    def _exported(self) -> Stored:
        build = partial(encoder_graph, self, self.config, self._dtype)
        return exported_once(build, self._dtype, self.parameters(), self.config.to_json_string())

    def build(self) -> None:
        self._graph_for(STREAMS)

    def _graph_for(self, tiles: int) -> ov.CompiledModel:
        if (streams := min(tiles, STREAMS, torch.get_num_threads())) not in self._graphs:
            self._graphs[streams] = imported(self._exported, self._dtype, streams)
        return self._graphs[streams]

    def run_tiles(self, tiles: Sequence[TileGroups], depths: Collection[int]) -> list[dict[int, Tensor]]:
        """The longest start first, so that the streams end together."""
        graph = self._graph_for(len(tiles))
        runs = [TileRun(graph, tile, self._dtype) for tile in tiles]
        try:
            for run in sorted(runs, key=lambda run: -run.count):
                run.request.start_async()
            return [{depth: run.states(depth - len(self) + 1) for depth in depths} for run in runs]
        finally:  # the graph must not write to tensors that have been freed
            for run in runs:
                run.request.wait()
            self._exported.release()


class TileRun:
    """A request, and the tensors that it reads and writes."""

    def __init__(self, graph: ov.CompiledModel, tile: TileGroups, dtype: torch.dtype) -> None:
        self.count, self.dtype, spare = len(tile.states), tile.states.dtype, -len(tile.states) % GROUPS
        states = pad(tile.states.to(dtype), (0, 0, 0, spare)).contiguous()
        self.inputs = states, pad(tile.bias.float(), (0, spare), value=HIDDEN)
        self.outputs = [torch.empty_like(states) for _ in graph.outputs]
        self.request = graph.create_infer_request()
        for port, values in zip([*graph.inputs, *graph.outputs], [*self.inputs, *self.outputs], strict=True):
            self.request.set_tensor(port, shared_tensor(values))

    def states(self, output: int) -> Tensor:
        self.request.wait()
        return self.outputs[output][: self.count].to(self.dtype)
