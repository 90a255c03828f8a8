"""Choosing a device, and the fastest dtype that is sound on it."""

import platform
from collections.abc import Mapping

import torch
from transformers import BatchFeature, PreTrainedModel

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16")  # without one of these it is emulated, and slower than float32


def pick_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator is not None:
        present += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in present:
        raise ValueError(f"This machine has no device {name!r}. Choose from: auto, {', '.join(present)}.")
    return torch.device(name)


def pick_dtype(device: torch.device, stored: torch.dtype | None, name: str = "auto") -> torch.dtype:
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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def devices_of(model: PreTrainedModel) -> list[torch.device]:
    """Where it computes, the main device first. `model.device` is `meta` if the first module is offloaded."""
    places = getattr(model, "hf_device_map", None) or {"": model.device}
    devices = dict.fromkeys(torch.device(place) for place in places.values() if place != "disk")
    return [device for device in devices if device.type != "cpu"] or [torch.device("cpu")]


def device_of(model: PreTrainedModel) -> torch.device:
    return devices_of(model)[0] if model.device.type == "meta" else model.device


def to_model(inputs: BatchFeature, model: PreTrainedModel) -> BatchFeature:
    return inputs.to(device_of(model), model.dtype)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{_cpu_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
    return device.type
