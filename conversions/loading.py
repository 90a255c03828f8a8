"""Opening a stock or converted checkpoint as a pruned model."""

import os
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, Unpack

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel

from ..models.chunked.configuration_chunked import BACKBONES, ChunkedImageConfig
from ..models.chunked.modeling_chunked import ChunkedImageModel
from ..models.common.configuration_pruned import PrunedConfigMixin
from ..models.families import find_family
from ..models.kernels.int8 import read_quantize, with_int8
from ..models.megrezo.configuration_megrezo import require_converted
from ..models.pruning.methods import Pruning
from ..utils.checks import InputError, as_input_error
from .hub_source import HUB_OPTIONS, HubOptions, HubSource, Source, explained, from_pretrained, with_options
from .processor_loading import processor_class
from .published_retriever import GETTING_A_RETRIEVER, PUBLISHED_RETRIEVER_ID

PUBLISHED_RETRIEVER = "pplx_contextual_qwen3_5"
RETRIEVERS = (ChunkedImageConfig.model_type, PUBLISHED_RETRIEVER)
KEEP_THEIR_DTYPE = ("bitsandbytes", "torchao")  # each is also the name of its package


def load(source: Source, pruning: Pruning | None = None, *, quantize: str | None = None, **kwargs: Any) -> Any:
    """Load a checkpoint with our classes. None of the checkpoint's own code is run.

    Args:
        source: A Hub id or a folder, stock or converted.
        pruning: Settings or a dict of their fields. By default a converted checkpoint's own, else `auto`.
        quantize: "int8" runs the matrix products in int8, which is faster on a CPU.
        **kwargs: Passed on to `from_pretrained`. Weights that are stored quantized keep their own `dtype`.

    Raises:
        InputError: If the family is not supported, the settings do not fit the model, or a tensor is missing,
            unexpected or of the wrong shape.
    """
    source, kind, quantize = _taking_hub_options(source, kwargs), None, read_quantize(quantize)
    given = kwargs.pop("config", None)
    values = given.to_dict() if given else read_config(source)
    is_retriever = values.get("model_type") in RETRIEVERS
    if is_retriever:
        kwargs["config"] = config = copy(given) or load_retriever_config(source)
        config.pruning, kind = config.pruning_settings(pruning), ChunkedImageModel
    elif given is not None:
        kwargs["config"] = config = copy(find_family(given.model_type).config.from_stock(given))
        config.pruning = config.pruning_settings(pruning)
    else:
        config = load_config(source, pruning)
        kwargs["pruning"] = config.pruning
    if dtype := fixed_dtype(config, kwargs.get("dtype") or kwargs.get("torch_dtype")):
        kwargs["dtype"] = dtype
    wants_info = kwargs.pop("output_loading_info", False)
    model, info = load_exactly(kind or find_family(config.model_type).model, source, **kwargs)
    model = with_int8(model) if quantize else model
    return (model, info) if wants_info else model


def _taking_hub_options(source: Source, kwargs: dict[str, Any]) -> HubSource:
    return with_options(source, **{name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs})


def load_exactly(
    kind: type, source: Source, *, may_hold_more: bool = False, **kwargs: object
) -> tuple[PreTrainedModel, dict[str, Collection[str]]]:
    """`kind.from_pretrained` with its loading info. A tensor that does not fit is an error."""
    kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that all faults are reported alike
    try:
        with as_input_error(f"transformers cannot load {source} with these options"):
            model, info = from_pretrained(kind, source, **kwargs)
    except SafetensorError as error:
        raise InputError(f"The weights of {source} are damaged ({error}). Download or copy them again.") from error
    require_exact_tensors(source, {**info, "unexpected_keys": ()} if may_hold_more else info)
    return model, info


def load_config(source: Source, pruning: Pruning | None = None, **hub_options: Unpack[HubOptions]) -> PrunedConfigMixin:
    """Our config for a checkpoint, with the settings checked against it. No weights are read."""
    values = read_config(source, **hub_options)
    if values.get("model_type") in RETRIEVERS:
        raise InputError(f"{source} is a retrieval model, which gives no answers. Use it with index and search.")
    if is_original_llava(values):
        raise InputError(f"{source} is LLaVA in its authors' layout. Convert it first: leanvlm convert {source} OUT")
    with valid_config():
        config = find_family(values.get("model_type")).config.from_dict(values)
    config.pruning = config.pruning_settings(pruning)
    return config


def is_original_llava(values: Mapping[str, object]) -> bool:
    """Its `model_type` may be that of transformers' own LLaVA."""
    return "mm_vision_tower" in values and "vision_config" not in values


def load_retriever_config(source: Source, **hub_options: Unpack[HubOptions]) -> ChunkedImageConfig:
    values = read_config(source, **hub_options)
    if values.get("model_type") != ChunkedImageConfig.model_type:
        raise InputError(
            f"{source} is a {values.get('model_type')!r} model, not a converted retrieval model. "
            + _retriever_hint(source, values)
        )
    with valid_config():
        return ChunkedImageConfig.from_dict(values)


def _retriever_hint(source: Source, values: Mapping[str, object]) -> str:
    """Quantized weights cannot be converted."""
    kind, name = None if values.get("quantization_config") else values.get("model_type"), shlex.quote(str(source))
    if kind == PUBLISHED_RETRIEVER:
        return f"It has the layout of {PUBLISHED_RETRIEVER_ID}. Convert it first: leanvlm convert {name} OUT"
    untrained = f"`leanvlm convert --family chunked {name} OUT` makes one of it, which then needs training. "
    return untrained * (kind in BACKBONES) + GETTING_A_RETRIEVER


@contextmanager
def valid_config() -> Iterator[None]:
    with as_input_error("The checkpoint's config.json is not valid", StrictDataclassError):
        yield


def read_config(source: Source, **hub_options: Unpack[HubOptions]) -> dict[str, Any]:
    """The values in a checkpoint's config.json."""
    source, path = with_options(source, **hub_options), Path(source)
    looks_like_path = isinstance(source.name, os.PathLike) or path.is_absolute() or str(source).startswith(".")
    if (looks_like_path or path.exists()) and not path.is_dir():
        raise FileNotFoundError(f"There is no folder {source}. Give a checkpoint's folder or its Hub id.")
    with explained(f"Cannot read the config of {source}. Check the folder or Hub id.", OSError, OSError, ValueError):
        values, _ = PreTrainedConfig.get_config_dict(source.name, **source.options)
    if not values:
        raise FileNotFoundError(f"{source} has no config.json. Give a transformers checkpoint's folder or its Hub id.")
    return values


def is_converted(config: PreTrainedConfig) -> bool:
    return type(config).__name__ in (getattr(config, "auto_map", None) or {}).get("AutoConfig", "")


def load_processor(source: Source, **kwargs: object) -> Any:
    """The checkpoint's usual processor. It takes video without torchvision too.

    `kwargs`, such as `revision`, `token` and `cache_dir`, go to `from_pretrained`.
    """
    source = _taking_hub_options(source, kwargs)
    config = PreTrainedConfig.get_config_dict(source.name, **source.options)[0]
    require_converted(source, config)
    kind = processor_class(config.get("model_type", ""))
    message = f"The processor of {source} does not load. Save one beside the weights."
    with explained(message, InputError, OSError, ValueError, KeyError):
        processor = from_pretrained(kind, source, **kwargs | {"trust_remote_code": False})
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{source} has no processor for images and text. Save one beside the weights.")
    return processor


def require_exact_tensors(source: Source, info: Mapping[str, Collection[Any]]) -> None:
    faults = {
        "missing": info["missing_keys"],
        "unexpected": info["unexpected_keys"],
        "of the wrong shape": [name for name, *_ in info["mismatched_keys"]],
    }
    if found := [f"{len(names)} {kind} ({_first_few(names)})" for kind, names in faults.items() if names]:
        raise InputError(
            f"The tensors of {source} do not fit its config: {'; '.join(found)}. "
            "Check that the weights are complete and belong to this config.json."
        )


def _first_few(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def quant_method(config: PreTrainedConfig | Mapping[str, Any]) -> str | None:
    """None for weights that are not quantized. Takes a config or the values of config.json."""
    values = config if isinstance(config, Mapping) else config.to_dict()
    stored = values.get("quantization_config") or (values.get("text_config") or {}).get("quantization_config")
    if not stored:
        return None
    method = stored.get("quant_method", "bitsandbytes")  # its early checkpoints name no method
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
    return config.dtype if isinstance(config.dtype, torch.dtype) else getattr(torch, stored)


def require_unquantized(source: Source, values: Mapping[str, object]) -> None:
    """For conversions that rename or change tensors."""
    if method := quant_method(values):
        raise InputError(
            f"{source} is quantized with {method}, and this conversion rewrites its tensors. "
            "Convert the unquantized model, and quantize the result."
        )
