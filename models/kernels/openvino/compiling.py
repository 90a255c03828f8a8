"""Compiling a graph for this CPU."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from ..int8_linear import weight_limit
from .library import ov
from .store import Stored, stored_once


def compiled(graph: ov.Model, dtype: torch.dtype, cache_type: str | None = None) -> ov.CompiledModel:
    """What is not in int8 runs in `dtype`. By default a KV cache has 16 bits."""
    precisions = _precisions(dtype) | ({"KV_CACHE_PRECISION": cache_type} if cache_type else {})
    return ov.Core().compile_model(graph, "CPU", precisions | _threads())


def exported_once(build: Callable[[], ov.Model], dtype: torch.dtype, weights: Iterable[Tensor], config: str) -> Stored:
    """The graph that `build` makes of these weights and this config."""

    def export() -> np.ndarray:
        return np.frombuffer(compiled(build(), dtype).export_model().getbuffer(), np.uint8)

    processor = [ov.Core().get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    return stored_once(export, weights, config, processor, dtype, weight_limit(), ov.get_version())


def imported(exported: Stored, dtype: torch.dtype, streams: int) -> ov.CompiledModel:
    """It runs so many requests at once, each on its share of the threads. Its weights stay in `exported`."""
    settings = _precisions(dtype) | _threads() | {"NUM_STREAMS": streams}
    return ov.Core().import_model(ov.Tensor(exported.data, shared_memory=True), "CPU", settings)


def graph_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the values between two products. OpenVINO has kernels for other CPUs than torch has."""
    is_half = dtype == torch.bfloat16 and "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return dtype if is_half else torch.float32


def _precisions(dtype: torch.dtype) -> dict[str, object]:
    is_half = graph_dtype(dtype) == torch.bfloat16
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if is_half else "f32",
        "KV_CACHE_PRECISION": "bf16" if is_half else "f16",
    }


def _threads() -> dict[str, object]:
    """As many as torch has. If they were pinned, those of several processes would take the same cores."""
    return {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
