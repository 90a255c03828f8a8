"""The parts that the graphs are written with."""

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .library import ops, ov

Value: TypeAlias = ov.Node | ov.Output
TYPES = {torch.float32: ov.Type.f32, torch.float16: ov.Type.f16, torch.bfloat16: ov.Type.bf16}
ROWS_AT_ONCE = 512  # in float32 they stay in the CPU's cache


def floats(values: Tensor | float) -> ov.Node:
    return ops.constant(torch.as_tensor(values, dtype=torch.float32).detach().contiguous().numpy())


def integers(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int32))


def reshaped(states: Value, *shape: int) -> ov.Node:
    return ops.reshape(states, integers(*shape), special_zero=False)


def transposed(states: Value, *order: int) -> ov.Node:
    return ops.transpose(states, integers(*order))


def shared_tensor(values: Tensor) -> ov.Tensor:
    """On the memory of `values`, which are contiguous."""
    bits = values.view(torch.float16) if values.dtype == torch.bfloat16 else values  # numpy has no bfloat16
    return ov.Tensor(bits.numpy(), ov.Shape([*values.shape]), TYPES[values.dtype])


def stored_weight(*parts: Tensor, may_share: bool = True) -> ov.Node:
    """The weights of products that have one input. A single one is not copied, so it must outlive the graph."""
    is_shared = may_share and len(parts) == 1 and parts[0].is_contiguous()
    weight = (parts[0] if is_shared else torch.cat(parts).contiguous()).detach()
    widened = ops.convert(ops.constant(shared_tensor(weight), shared_memory=is_shared), np.float32)
    widened.rt_info["decompression_0"] = ""  # or OpenVINO would keep a copy in float32
    return widened


def exact_weight(*parts: Tensor) -> ov.Node:
    """In 16 bits if that loses nothing, as when a checkpoint in half precision is loaded in float32."""
    for dtype in (torch.bfloat16, torch.float16) if parts[0].dtype == torch.float32 else ():
        rows = (rows for part in parts for rows in part.split(ROWS_AT_ONCE))
        if all(torch.equal(own, own.to(dtype).float()) for own in rows):
            return stored_weight(*(part.to(dtype) for part in parts), may_share=False)
    return stored_weight(*parts)


def int8_weight(values: np.ndarray, scales: Tensor, is_shared: bool = False) -> ov.Node:
    """With a scale for each output channel. OpenVINO keeps it in int8."""
    constant = ops.constant(ov.Tensor(values, shared_memory=True), shared_memory=is_shared)
    return ops.multiply(ops.convert(constant, np.float32), floats(scales))


def product(states: Value, *weights: ov.Node) -> ov.Node:
    """With several weights, their outputs stand side by side."""
    outputs = [ops.matmul(states, weight, transpose_a=False, transpose_b=True) for weight in weights]
    return outputs[0] if len(outputs) == 1 else ops.concat(outputs, -1)
