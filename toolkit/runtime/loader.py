"""Picking a device and a dtype, and loading a checkpoint there. The engine and every command load through this."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import torch
from accelerate.utils import check_device_map
from transformers import PreTrainedConfig

from leanvlm.conversions.adapters import Adapter, adapter_folder, load_adapter
from leanvlm.conversions.hub_source import Source, with_options
from leanvlm.conversions.loading import fixed_dtype, load, quant_method
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.kernels.int8 import read_quantize, with_int8
from leanvlm.models.kernels.int8_linear import has_vnni
from leanvlm.models.kernels.runtime import has_runtime
from leanvlm.models.pruning.methods import Pruning
from leanvlm.utils.checks import InputError, as_input_error, require_known, require_valid_text

from ..defaults import STRATEGIES
from ..storage.files import digest_of, short_digest
from .hardware import DTYPES, dtype_name, main_device, pick_device, pick_dtype
from .processes import ALONE, ProcessGroup

SPEED_OPTIONS = ("device_map", "max_memory", "attn_implementation")
PLACING = ("device_map", "quantization_config", "distributed_config", "tp_plan")


def at_revision(name: str, revision: str | None) -> Source:
    require_valid_text(name, f"model's name {name}")
    if revision is not None and Path(name).is_dir():
        raise InputError(f"{name} is a folder, and only a model on the Hub has revisions. Leave out {revision!r}.")
    return name if revision is None else with_options(name, revision=revision)


class Loader:
    """`options` go to `from_pretrained`. With a `device_map` among them, `device` is its main device."""

    def __init__(
        self,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        processes: ProcessGroup = ALONE,
        *,
        quantize: str | None = None,
        adapter: Adapter | None = None,
        **options: Any,
    ) -> None:
        self.dtype, self.processes, self.quantize = dtype_name(dtype or "auto"), processes, read_quantize(quantize)
        self.options = {name: value for name, value in options.items() if value is not None}
        self.is_quantize_given, self.adapter = quantize is not None, adapter
        self.seconds = 0.0  # spent on loading
        require_known(self.dtype, ["auto", *DTYPES], "dtype")
        if (placement := options.get("device_map")) is None:
            self.device = processes.device(str(device or "auto"))
        elif device not in (None, "auto"):
            raise InputError("device and device_map both say where the model goes. Give one of them.")
        elif placement in STRATEGIES:
            self.device = main_device(options["max_memory"]) if options.get("max_memory") else pick_device()
        else:
            self.device = main_device(placement.values() if isinstance(placement, Mapping) else [placement])

    def dtype_for(self, config: PreTrainedConfig) -> torch.dtype:
        """Also refuses attention that transformers would load, and then run wrongly or not at all."""
        dtype = fixed_dtype(config, self.dtype) or pick_dtype(self.device, config.dtype, self.dtype)
        name = str(self.options.get("attn_implementation"))
        if name.startswith("paged"):
            raise InputError(
                f"{name} is for continuous batching, and gives wrong answers without it. Use sdpa or eager."
            )
        if name.startswith("flash_attention") and self.device.type == "cpu":
            raise InputError(f"{name} needs a GPU, and the model goes to the CPU. Use sdpa there.")
        if name.startswith("flash_attention") and dtype == torch.float32:
            raise InputError(f"{name} does not take float32. Give --dtype bfloat16, or use sdpa.")
        return dtype

    def may_use_runtime(self, config: PreTrainedConfig) -> bool:
        """Whether OpenVINO may run steps in float32. A dtype or a placement that is given is followed to the letter."""
        is_plain = not (self.options.keys() & PLACING or quant_method(config) or self.adapter)
        return is_plain and self.dtype in ("auto", "float32") and self.device.type == "cpu" and has_runtime()

    def may_quantize(self, config: PrunedConfigMixin) -> bool:
        """Whether int8 is the default. It is scored only with OpenVINO, and without VNNI its encoder is no faster."""
        return self.dtype == "auto" and self.may_use_runtime(config) and config.keeps_score_in_int8 and has_vnni()

    def with_quantize(self, quantize: str) -> Self:
        """As if that had been given."""
        twin = copy(self)
        twin.quantize, twin.is_quantize_given = read_quantize(quantize), True
        return twin

    @cached_property
    def adapter_digest(self) -> str | None:
        files = sorted(adapter_folder(self.adapter).glob("adapter_*")) if self.adapter else []
        return short_digest([*map(digest_of, files)]) if files else None

    @property
    def speed_options(self) -> dict[str, object]:
        """What a stored timing depends on beside the hardware and the dtype. None where an option is not given."""
        limits = self.options.get("max_memory")
        values = {name: self.options.get(name) for name in SPEED_OPTIONS}
        return values | {"max_memory": limits and {str(place): size for place, size in limits.items()}}

    def load(
        self, source: Source, dtype: torch.dtype, pruning: Pruning | None = None, read: Callable[..., Any] | None = None
    ) -> Any:
        """`read` loads in place of `leanvlm.load`."""
        start = perf_counter()
        is_sharded = self.options.keys() & {"distributed_config", "tp_plan"}
        options = {"dtype": dtype, **({} if is_sharded else {"device_map": self.device}), **self.options}
        model = read(source, **options) if read else load(source, pruning, **options)
        if isinstance(placement := options.get("device_map"), dict):
            with as_input_error("The device map does not fit the model"):
                check_device_map(model, placement)  # if it names one device, transformers leaves the rest on the CPU
        if self.adapter:
            load_adapter(model, self.adapter)
        model = with_int8(model) if self.quantize else model
        self.seconds += perf_counter() - start
        return model
