"""Running a model's matrix products in int8 on a CPU."""

import warnings
from copy import copy
from typing import TypeVar

from torch import Tensor, nn
from transformers.activations import GELUTanh

from ...utils.checks import InputError, require_known
from ..decoder.modeling_llama import LeanLlamaDecoderLayer
from .int8_layer import Int8LlamaLayer
from .int8_linear import Int8Linear, has_kernels

Model = TypeVar("Model", bound=nn.Module)
QUANTIZATIONS = ("none", "int8")


def read_quantize(quantize: str | None) -> str | None:
    """None if nothing is to be quantized."""
    require_known(quantize or "none", QUANTIZATIONS, "quantize")
    return None if quantize == "none" else quantize


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())


def with_int8(model: Model) -> Model:
    """A second model on the same tensors. Where int8 cannot run, it warns and gives `model` itself."""
    if is_int8(model):
        return model
    if getattr(model, "hf_quantizer", None) is not None:
        raise InputError("These weights are quantized already. Leave out quantize, or load the original weights.")
    if cause := _obstacle(model):
        warnings.warn(f"The model runs without int8, which needs {cause}. Leave out quantize.", stacklevel=3)
        return model
    twin = shallow_copy(model)
    _replace_parts(twin)
    return twin


def _obstacle(model: nn.Module) -> str | None:
    is_dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())
    if is_dispatched or not all(one.is_cpu and type(one.data) is Tensor for one in model.parameters()):
        return "all of it in the CPU's memory"
    return None if has_kernels() else "a build of torch with oneDNN's int8 kernels for this CPU"


def shallow_copy(module: Model) -> Model:
    """It has the same children and tensors, and may be given others."""
    twin = copy(module)
    vars(twin).update({name: copy(value) for name, value in vars(twin).items() if isinstance(value, dict | set)})
    return twin


def _replace_parts(twin: nn.Module) -> None:
    """The exact GELU is four times as fast as the approximation, and within 0.001 of it."""
    for name, child in twin.named_children():
        if type(child) is nn.Linear:
            setattr(twin, name, Int8Linear(child))
        elif isinstance(child, GELUTanh):
            setattr(twin, name, nn.GELU())
        else:
            own = shallow_copy(child)
            setattr(twin, name, Int8LlamaLayer.like(own) if type(own) is LeanLlamaDecoderLayer else own)
            _replace_parts(getattr(twin, name))
