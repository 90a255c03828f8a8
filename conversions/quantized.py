"""What is special about a checkpoint whose weights are stored quantized."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from .hub_source import Source

KEEP_THEIR_DTYPE = ("bitsandbytes", "torchao")  # each is also the name of its package


def quant_method(config: PreTrainedConfig | Mapping[str, Any]) -> str | None:
    """None for weights that are not quantized. Takes a config or the values of config.json."""
    values = config if isinstance(config, Mapping) else config.to_dict()
    stored = values.get("quantization_config") or (values.get("text_config") or {}).get("quantization_config")
    if not stored:
        return None
    method = stored.get("quant_method", "bitsandbytes")  # whose first checkpoints name none
    return str(getattr(method, "value", method))


def fixed_dtype(config: PreTrainedConfig, wanted: torch.dtype | str | None = None) -> torch.dtype | None:
    """The only dtype that the checkpoint runs in, or None if any will do.

    Asked for another, transformers casts the biases but no `weight`, quantized or not, and the two no longer fit.
    """
    if config.dtype is None or quant_method(config) not in KEEP_THEIR_DTYPE:
        return None
    stored, asked = (str(dtype).removeprefix("torch.") for dtype in (config.dtype, wanted or "auto"))
    if asked not in ("auto", stored):
        warnings.warn(
            f"The weights were quantized in {stored}, so the model runs in that and not in {asked}. "
            "For another dtype, quantize the original model in it.",
            stacklevel=3,
        )
    return config.dtype


def require_unquantized(source: Source, values: Mapping[str, Any]) -> None:
    """For conversions that rename or change tensors."""
    if method := quant_method(values):
        raise ValueError(
            f"{source} is quantized with {method}, and this conversion rewrites its tensors. "
            "Convert the unquantized model, and quantize the result."
        )
