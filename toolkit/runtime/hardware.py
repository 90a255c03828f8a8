"""Choosing a device and its dtype, and telling its faults from those of one input."""

import errno
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import OutOfMemoryError
from transformers import BatchFeature, PreTrainedModel

from leanvlm.utils.checks import InputError

from ..defaults import DTYPE_NAMES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPE_NAMES}
CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16")  # without one of these it is emulated, and slower than float32
NO_MEMORY = re.compile(  # in the words of the CPU's allocator, CUDA, cuBLAS, cuDNN, HIP, Apple's and Intel's GPUs
    r"DefaultCPUAllocator|bad_alloc|out[ _]?of[ _]?(device_|host_)?memory|ALLOC(ATION)?[ _]FAILED|MemoryAllocation"
    r"|(insufficient|not enough) memory|(failed|unable) to (allocate|calloc)|Invalid buffer size",
    re.IGNORECASE,
)
DEVICE_ERROR = re.compile(r"\b(CUDA|cuDNN|HIP|MPS|XPU|NCCL)( \w+)? error", re.IGNORECASE)


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        present += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in present:
        raise InputError(f"This machine has no device {name!r}. Choose from: auto, {', '.join(present)}.")
    return torch.device(name)


def pick_dtype(device: torch.device, stored: torch.dtype | str | None, name: str = "auto") -> torch.dtype:
    """float16 is picked only for weights stored in it: models trained in another dtype can overflow its range."""
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        capabilities = _cpu_capabilities()
        return torch.bfloat16 if any(capabilities.get(flag) for flag in CPU_BFLOAT16) else torch.float32
    if stored == torch.float16:
        return torch.float16
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32
    return torch.bfloat16


def _cpu_capabilities() -> Mapping[str, object]:
    """Older torch has no such list. There oneDNN answers for Arm; on x86 its answer would include emulation."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    if platform.machine() == "aarch64" and torch.backends.mkldnn.is_available():
        return {"bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported()}
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported(), "amx_bf16": torch.cpu._is_amx_tile_supported()}


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def devices_of(model: PreTrainedModel) -> list[torch.device]:
    """Where it computes, the main device first. `model.device` is `meta` if the first module is offloaded."""
    placement = getattr(model, "hf_device_map", None) or {"": model.device}
    devices = dict.fromkeys(torch.device(place) for place in placement.values() if place != "disk")
    return [device for device in devices if device.type != "cpu"] or [torch.device("cpu")]


def device_of(model: PreTrainedModel) -> torch.device:
    return devices_of(model)[0] if model.device.type == "meta" else model.device


def to_model(inputs: BatchFeature, model: PreTrainedModel) -> BatchFeature:
    return inputs.to(device_of(model), model.dtype)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans anew for each length of the keys, which takes longer than a decoding step. Other kernels do not."""
    if not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{_cpu_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
    return device.type


def main_device(placement: Iterable[int | str | torch.device]) -> torch.device:
    """Where offloaded modules run: the first accelerator among them, or else the CPU. All must exist."""
    accelerator, devices = pick_device(), []
    for place in placement:
        if isinstance(place, int) and accelerator.type == "cpu":
            raise InputError(f"This machine has no accelerator, so no device {place}. Use cpu or disk.")
        if str(place) not in ("cpu", "disk"):
            devices.append(pick_device(f"{accelerator.type}:{place}" if isinstance(place, int) else str(place)))
    return devices[0] if devices else torch.device("cpu")


def is_out_of_memory(error: Exception) -> bool:
    """Most libraries raise a plain `RuntimeError`, and a mapping that fails an `OSError`."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_worded = isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error)))
    return is_worded or isinstance(error, OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


def is_device_fault(error: Exception) -> bool:
    """After one, no other input would fare better. Any other fault belongs to its input alone."""
    return isinstance(error, RuntimeError) and bool(DEVICE_ERROR.search(str(error))) and not is_out_of_memory(error)


def cause_of(error: Exception) -> str:
    if is_out_of_memory(error):
        return f"Memory ran out. Give less input, prune more, or take a smaller model. {_joined(error)}".strip()
    is_worded = isinstance(error, InputError | OSError | ImportError)
    return _joined(error) if is_worded else f"{type(error).__name__}: {_joined(error)}"


def _joined(error: Exception) -> str:
    return re.sub(r"\s*\n\s*", " ", str(error).strip())
