"""Handing a model's hot loops to OpenVINO, where the extra `cpu` is installed and has graphs for the model."""

import os
import platform
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any, Generic

from torch import nn
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from ..decoder.modeling_llama import LeanLlamaModel
from ..vision.group_encoding import FusedLayers
from .int8 import Model, is_int8, shallow_copy

if TYPE_CHECKING:
    from .openvino.compiled_decoder import CompiledDecoder, ExactSteps

OPENVINO = "2026.5."  # as the extra names it
MOST_PARAMETERS = 3e9  # a graph takes memory and disk space beside the weights
HEAD_SIZES = (32, 64, 96, 128)  # those that its attention takes


@cache
def _is_installed() -> bool:
    try:
        return version("openvino").startswith(OPENVINO) and platform.machine() in ("x86_64", "AMD64")
    except PackageNotFoundError:
        return False


def has_runtime() -> bool:
    return _is_installed() and os.environ.get("LEANVLM_OPENVINO") != "0"


class Runtime(Generic[Model]):
    """The graphs of a model's weights as they are now. Each is built when it is first used.

    Attributes:
        model: On the same tensors, with the vision encoder's graph if there is one.
        is_used: Whether the model is in int8, and has graphs for that.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.is_used = model, False
        if is_int8(model) and _suits(model):
            self.model, self.is_used = _with_compiled_layers(model), True

    def build(self, encoder: bool, decoder: bool) -> None:
        """Now, and not for the first request."""
        for module in self.model.modules() if self.is_used and encoder else ():
            if isinstance(module, FusedLayers):
                module.build()
        _ = decoder and self.decoder

    @cached_property
    def decoder(self) -> "CompiledDecoder | None":
        model: Any = self.model
        if not self.is_used or not _has_graph(model.get_decoder()):
            return None
        from .openvino.compiled_decoder import CompiledDecoder

        return CompiledDecoder(model.get_decoder(), model.lm_head)

    @cached_property
    def has_exact_steps(self) -> bool:
        model: Any = self.model
        return _suits(model) and not is_int8(model) and _has_graph(model.get_decoder())

    @cached_property
    def exact_steps(self) -> "ExactSteps":
        from .openvino.compiled_decoder import ExactSteps

        model: Any = self.model
        return ExactSteps(model.get_decoder(), model.lm_head)


def _suits(model: nn.Module) -> bool:
    tower = getattr(getattr(model, "model", None), "vision_model", None)
    if not (has_runtime() and isinstance(tower, Idefics3VisionTransformer)):
        return False
    has_adapters = any(hasattr(module, "merged_adapters") for module in model.modules())
    return not has_adapters and sum(one.numel() for one in model.parameters()) <= MOST_PARAMETERS


def _with_compiled_layers(model: Any) -> Any:
    if model.model.vision_model.config.hidden_act != "gelu_pytorch_tanh":
        return model
    from .openvino.compiled_encoder import CompiledLayers

    twin = part = shallow_copy(model)
    for name in ("model", "vision_model", "encoder"):
        setattr(part, name, shallow_copy(getattr(part, name)))
        part = getattr(part, name)
    part.layers = CompiledLayers(part.layers, model.model.vision_model.config)
    return twin


def _has_graph(decoder: nn.Module) -> bool:
    if not isinstance(decoder, LeanLlamaModel):
        return False
    config = decoder.config
    return (
        config.hidden_act == "silu" and config.head_dim in HEAD_SIZES and not (config.attention_bias or config.mlp_bias)
    )
