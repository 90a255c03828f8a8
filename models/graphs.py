"""Running a model's parts as graphs: each is compiled once for all sizes, and a whole pass is replayed on CUDA."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import CompileConfig

from .batching import rounded_up
from .lru_cache import LRUCache

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
WITHOUT_REPLAY = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}  # of the modes that have it
LEAST_PADDING = 64  # tokens
RECORDED_BYTES, LEAST_BYTES = 2 << 30, 16 << 20  # of all recordings' outputs, and what any one counts for
ADAPTER_STATE = ("active_adapter", "disable_adapters", "merged_adapters", "scaling")  # of a layer of PEFT's


class Recording(NamedTuple):
    """Without `replay`, a pass that has run once."""

    replay: Callable[[], object] | None = None
    inputs: Sequence[Any] = ()
    outputs: Any = None


class CudaRecorder:
    """torch.compile's own recordings end at each compiled part, and belong to the thread that made them."""

    def __init__(self) -> None:
        self.pool: Any = None  # recordings can share their memory, since their outputs are copied at once

    def can_record(self, device: torch.device) -> bool:
        return device.type == "cuda" and not torch.is_autocast_enabled("cuda")

    def record(self, run: Callable[[], Result], device: torch.device) -> tuple[Callable[[], object], Result]:
        with torch.cuda.device(device):
            graph, self.pool = torch.cuda.CUDAGraph(), self.pool or torch.cuda.MemPool()
            with torch.cuda.graph(graph, self.pool.id, torch.cuda.Stream(), capture_error_mode="thread_local"):
                return graph.replay, run()


class Graphs:
    """One model's. Without a `config`, everything runs as it is written."""

    def __init__(self, config: CompileConfig | None, recorder: CudaRecorder | None = None) -> None:
        self.config, self.recorder = config, recorder or CudaRecorder()
        self._compiles, self._records = config is not None, config is not None and config.mode in WITHOUT_REPLAY
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._recordings, self._lock, self._weights = LRUCache(RECORDED_BYTES), Lock(), ""

    def __reduce__(self) -> tuple[type["Graphs"], tuple[CompileConfig | None]]:
        """A copy of a model starts afresh."""
        return Graphs, (self.config,)

    def padded(self, tokens: int) -> int:
        """A length that other requests share. A long one grows by at most an eighth."""
        return tokens if self.config is None else rounded_up(tokens, max(LEAST_PADDING, 1 << tokens.bit_length() >> 4))

    def follow(self, model: nn.Module) -> None:
        """Recordings hold the weights' addresses and the adapters' state, so they go if those have changed."""
        if self._records:
            weights = repr((adapter_state(model), [one.data_ptr() for one in (*model.parameters(), *model.buffers())]))
            if weights != self._weights:
                self.forget()
                self._weights = weights

    def forget(self) -> None:
        self._recordings.clear()

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        """Through the compiled function. Modules among the arguments share its graph if they are alike."""
        if self.config is None or not self._compiles:
            return function(*args)
        if function not in self._compiled:
            self._compiled[function] = _compiled(function, self.config)
        try:
            return self._compiled[function](*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self.config.fullgraph:
                raise
            result, self._compiles = function(*args), False
            warnings.warn(f"Compiling failed, so the model runs uncompiled. {error}".splitlines()[0], stacklevel=2)
            return result

    def replay(self, key: Hashable, run: Callable[..., Result], *inputs: Tensor | None) -> Result:
        """`run(*inputs)`. The `key` and the inputs' shapes must tell all else that it depends on.

        The first call compiles, the second is recorded, and later ones launch that as one graph.
        """
        device = cast(Tensor, inputs[0]).device
        if not (self._records and self.recorder.can_record(device)):
            return run(*inputs)
        key = (
            key,
            torch.is_inference_mode_enabled(),
            *(one if one is None else (one.shape, one.dtype) for one in inputs),
        )
        with self._lock:
            if (recording := self._recordings.get(key, Recording)) is None:
                outputs = run(*inputs)
                if _bytes(outputs) <= RECORDED_BYTES // 2:  # so long a pass does not wait for the host anyway
                    self._recordings.put(key, Recording(), LEAST_BYTES)
                return outputs
            if recording.replay is None:
                recording = self._record(key, run, inputs, device)
            if recording.replay is None:
                return run(*inputs)
            for held, new in zip(recording.inputs, inputs, strict=True):
                if held is not None:
                    held.copy_(new)
            recording.replay()
            return tree_map_only(Tensor, Tensor.clone, recording.outputs)

    def _record(
        self, key: Hashable, run: Callable[..., object], inputs: Sequence[Tensor | None], device: torch.device
    ) -> Recording:
        held = [None if one is None else one.clone() for one in inputs]
        run(*held)  # their strides may need another graph, and nothing may compile during a recording
        try:
            replay, outputs = self.recorder.record(lambda: run(*held), device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._records = False
            warnings.warn(f"The model runs without CUDA graphs. {error}".splitlines()[0], stacklevel=2)
            return Recording()
        return self._recordings.put(key, Recording(replay, held, outputs), max(LEAST_BYTES, _bytes(outputs)))


UNCOMPILED = Graphs(None)


def adapter_state(model: nn.Module) -> list[object]:
    adapted = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    return [getattr(module, name, None) for module in adapted for name in ADAPTER_STATE]


def _compiled(function: Function, config: CompileConfig) -> Function:
    """torch allows a function's code only a few graphs, so each model gets a copy of it."""
    own = FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
    mode = None if config.options else WITHOUT_REPLAY.get(config.mode, config.mode)
    options = {"backend": config.backend, "mode": mode, "options": config.options, "fullgraph": config.fullgraph}
    return cast(Function, torch.compile(own, dynamic=config.dynamic is not False, **options))


def _bytes(outputs: object) -> int:
    return sum(one.nbytes for one in tree_leaves(outputs) if isinstance(one, Tensor))
