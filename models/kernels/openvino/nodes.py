"""The parts that the graphs are written with."""

import numpy as np
import torch
from torch import Tensor

from ..int8_linear import quantized
from .library import ops, ov

Value = ov.Node | ov.Output


def floats(values: Tensor | float) -> ov.Node:
    return ops.constant(torch.as_tensor(values, dtype=torch.float32).detach().contiguous().numpy())


def integers(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int32))


def reshaped(states: Value, *shape: int) -> ov.Node:
    return ops.reshape(states, integers(*shape), special_zero=False)


def transposed(states: Value, *order: int) -> ov.Node:
    return ops.transpose(states, integers(*order))


def stored_weight(weight: Tensor) -> ov.Node:
    if weight.dtype != torch.bfloat16:
        return floats(weight)
    bits = ov.Tensor(weight.detach().contiguous().view(torch.float16).numpy(), ov.Shape([*weight.shape]), ov.Type.bf16)
    return ops.convert(ops.constant(bits, shared_memory=False), np.float32)


def int8_weight(weight: Tensor, limit: int) -> ov.Node:
    """With a scale for each output channel. OpenVINO keeps it in int8."""
    values, scales = quantized(weight.detach().to(torch.float32, copy=True), limit)
    return ops.multiply(ops.convert(ops.constant(values.numpy()), np.float32), floats(scales))


def product(states: Value, weight: ov.Node, bias: Tensor | None = None) -> ov.Node:
    result = ops.matmul(states, weight, transpose_a=False, transpose_b=True)
    return result if bias is None else ops.add(result, floats(bias[None]))
