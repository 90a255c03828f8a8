"""Compiling a graph for this CPU, and keeping the result on disk for later runs."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from zlib import crc32

import numpy as np
import torch
from huggingface_hub import constants
from torch import Tensor

from ..int8_linear import weight_limit
from .library import ov

KEPT = 8  # graphs


def graph_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "leanvlm" / "openvino"


def compiled(graph: ov.Model, dtype: torch.dtype, cache_type: str | None = None) -> ov.CompiledModel:
    """What is not in int8 runs in `dtype`. By default a KV cache has 16 bits."""
    precisions = _precisions(dtype) | ({"KV_CACHE_PRECISION": cache_type} if cache_type else {})
    return ov.Core().compile_model(graph, "CPU", precisions | _threads())


def exported_once(
    build: Callable[[], ov.Model], dtype: torch.dtype, weights: Iterable[Tensor], config: str
) -> ov.Tensor:
    """The graph that `build` makes of these weights and this config, from the disk if an earlier run has made it."""
    core = ov.Core()
    processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    file = graph_folder() / _digest(weights, config, processor, dtype, weight_limit(), ov.get_version())
    with suppress(OSError):
        if (stored := _read(file)) is not None:
            return stored
    exported = compiled(build(), dtype).export_model().getbuffer()
    with suppress(OSError):  # then each run builds it
        _keep(exported, file)
    return ov.Tensor(np.frombuffer(exported, np.uint8), shared_memory=False)


def imported(exported: ov.Tensor, dtype: torch.dtype, streams: int) -> ov.CompiledModel:
    """It runs so many requests at once, each on its share of the threads. Its weights stay in `exported`."""
    return ov.Core().import_model(exported, "CPU", _precisions(dtype) | _threads() | {"NUM_STREAMS": streams})


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    is_half = dtype == torch.bfloat16 and "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return dtype if is_half else torch.float32


def _precisions(dtype: torch.dtype) -> dict[str, object]:
    is_half = working_dtype(dtype) == torch.bfloat16
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if is_half else "f32",
        "KV_CACHE_PRECISION": "bf16" if is_half else "f16",
    }


def _threads() -> dict[str, object]:
    """As many as torch has. If they were pinned, those of several processes would take the same cores."""
    return {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}


def _digest(weights: Iterable[Tensor], *facts: object) -> str:
    """Of all that a graph depends on, the code that writes it included."""
    digest = sha256(repr(facts).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    for weight in weights:
        digest.update(weight.detach().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _read(file: Path) -> ov.Tensor | None:
    """None if it is damaged, which OpenVINO would not notice."""
    with file.open("rb") as stream:
        checksum = stream.read(4)
        stored = ov.Tensor(ov.Type.u8, [file.stat().st_size - len(checksum)])
        stream.readinto(stored.data)
    os.utime(file)
    return stored if checksum == _checksum(stored.data.data) else None


def _checksum(data: memoryview) -> bytes:
    return crc32(data).to_bytes(4)


def _keep(exported: memoryview, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    for old in sorted(file.parent.iterdir(), key=os.path.getmtime, reverse=True)[KEPT - 1 :]:
        old.unlink()
    with NamedTemporaryFile(dir=file.parent, delete=False) as staged:
        staged.writelines([_checksum(exported), exported])
    Path(staged.name).replace(file)
