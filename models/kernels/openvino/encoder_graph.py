"""The graph of a SigLIP encoder's layers, for the groups of patches of one tile.

Its products are those of `Int8Weight`: inputs are rotated, and each token has its own scale. Fixed scales would be
no faster, and would need a calibration that some image exceeds. The exact GELU is faster than its tanh
approximation, and within 0.001 of it.
"""

from collections.abc import Iterable
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..int8_linear import ROTATED, TINY, hadamard, quantized, rotated, weight_limit
from .library import ops, ov
from .nodes import TYPES, Value, floats, int8_weight, integers, product, reshaped, transposed


class Rounded(NamedTuple):
    """The input of some products, less a `shift` that is the same for all tokens."""

    values: ov.Node
    scales: ov.Node
    rotation: Tensor
    shift: Tensor | None


def encoder_graph(layers: Iterable[Any], config: PreTrainedConfig, dtype: torch.dtype) -> ov.Model:
    """From states (groups, hidden) and a bias (1, 1, 1, groups) on the keys, to the last layer's input and output.

    The states come and go in `dtype`. With outputs in float32, OpenVINO would widen every sum that leads to them.
    """
    inputs = [ops.parameter([-1, config.hidden_size], TYPES[dtype]), ops.parameter([1, 1, 1, -1], np.float32)]
    states, bias = ops.convert(inputs[0], np.float32), inputs[1]
    for layer in layers:
        before = states
        states = ops.add(states, _attention(_normalized(states, layer.layer_norm1), bias, layer.self_attn))
        inner = ops.gelu(_product(_normalized(states, layer.layer_norm2), layer.mlp.fc1), "erf")
        states = ops.add(states, _product(_rounded(inner, config.intermediate_size), layer.mlp.fc2))
    return ov.Model([ops.convert(one, TYPES[dtype]) for one in (before, states)], inputs)


def _attention(states: Rounded, bias: Value, attention: Any) -> ov.Node:
    projections = (attention.q_proj, attention.scale), (attention.k_proj, 1.0), (attention.v_proj, 1.0)
    queries, keys, values = (
        transposed(reshaped(_product(states, *one), 1, -1, attention.num_heads, attention.head_dim), 0, 2, 1, 3)
        for one in projections
    )
    weights = ops.softmax(ops.add(ops.matmul(queries, keys, False, True), bias), 3)
    mixed = reshaped(transposed(ops.matmul(weights, values, False, False), 0, 2, 1, 3), -1, attention.embed_dim)
    return _product(_rounded(mixed, attention.embed_dim), attention.out_proj)


def _normalized(states: Value, norm: nn.LayerNorm) -> Rounded:
    scaled = ops.multiply(ops.mvn(states, integers(1), True, norm.eps, "inside_sqrt"), floats(norm.weight[None]))
    return _rounded(scaled, len(norm.weight), norm.bias)


def _rounded(states: Value, size: int, shift: Tensor | None = None) -> Rounded:
    rotation = hadamard(gcd(size, ROTATED))
    turned = reshaped(product(reshaped(states, -1, len(rotation)), floats(rotation)), -1, size)
    most, least = (reduce(turned, integers(1), keep_dims=True) for reduce in (ops.reduce_max, ops.reduce_min))
    scales = ops.maximum(ops.maximum(most, ops.negative(least)), floats(TINY))
    limits = [floats(-128 / 127), floats(1.0)] * 2
    values = ops.fake_quantize(ops.multiply(turned, ops.divide(floats(1.0), scales)), *limits, levels=256)
    return Rounded(values, scales, rotation, shift)


def _product(inputs: Rounded, linear: nn.Linear, factor: float = 1.0) -> ov.Node:
    weight, bias = factor * linear.weight.float(), factor * linear.bias.float()
    bias = bias if inputs.shift is None else bias + weight @ inputs.shift.float()
    values, scales = quantized(rotated(weight.detach(), inputs.rotation), weight_limit())
    outputs = product(inputs.values, int8_weight(values.numpy(), scales))
    return ops.add(ops.multiply(outputs, inputs.scales), floats(bias[None]))
