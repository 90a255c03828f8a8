"""Telling what an exception means for a run over many inputs, and saying it in a line."""

import re

from accelerate.utils.memory import should_reduce_batch_size
from torch import OutOfMemoryError

DEVICE_ERROR = re.compile(r"\b(CUDA|cuDNN|HIP|MPS|XPU|NCCL)( \w+)? error", re.IGNORECASE)


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain `RuntimeError`, whose words differ between systems."""
    is_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpu or isinstance(error, OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


def is_device_fault(error: Exception) -> bool:
    """After one, no other input would fare better. Any other fault belongs to its input alone."""
    return isinstance(error, RuntimeError) and bool(DEVICE_ERROR.search(str(error))) and not is_out_of_memory(error)


def cause_of(error: Exception) -> str:
    if is_out_of_memory(error):
        return f"Memory ran out. Give less input, prune more, or take a smaller model. {_joined(error)}".strip()
    is_worded = isinstance(error, ValueError | OSError | ImportError)
    return _joined(error) if is_worded else f"{type(error).__name__}: {_joined(error)}"


def _joined(error: Exception) -> str:
    return re.sub(r"\s*\n\s*", " ", str(error).strip())
