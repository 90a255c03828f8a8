"""The graph of a SigLIP encoder's layers, for the groups of patches of one tile.

Its products are those of `Int8Weight`: inputs are rotated, and each token has its own scale. Fixed scales would be
no faster, and would need a calibration that some image exceeds.
"""

from collections.abc import Iterable
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..int8_linear import TINY, hadamard, rotated, weight_limit
from .library import ops, ov
from .nodes import Value, floats, int8_weight, integers, product, reshaped, stored_weight, transposed

ROTATED = 64  # channels that are rotated together


class Rounded(NamedTuple):
    """The input of some products, less a `shift` that is the same for all tokens."""

    values: ov.Node
    scales: ov.Node
    rotation: Tensor
    shift: Tensor | None


def encoder_graph(layers: Iterable[Any], config: PreTrainedConfig) -> ov.Model:
    """From states (groups, hidden) and a bias (1, 1, 1, groups) on the keys, to the last layer's input and output."""
    inputs = [ops.parameter([-1, config.hidden_size], np.float32), ops.parameter([1, 1, 1, -1], np.float32)]
    states, bias = inputs
    for layer in layers:
        before = states
        states = ops.add(states, _attention(_normalized(states, layer.layer_norm1), bias, layer.self_attn))
        inner = ops.gelu(_product(_normalized(states, layer.layer_norm2), layer.mlp.fc1), "tanh")
        states = ops.add(states, _product(_rounded(inner, config.intermediate_size), layer.mlp.fc2))
    return ov.Model([before, states], inputs)


def _attention(states: Rounded, bias: Value, attention: Any) -> ov.Node:
    """Its last product is small, and would lose the most in int8."""
    shape = 1, -1, attention.num_heads, attention.head_dim
    queries = reshaped(_product(states, attention.q_proj, attention.scale), *shape)
    keys, values = (reshaped(_product(states, one), *shape) for one in (attention.k_proj, attention.v_proj))
    scores = ops.matmul(transposed(queries, 0, 2, 1, 3), transposed(keys, 0, 2, 3, 1), False, False)
    mixed = ops.matmul(ops.softmax(ops.add(scores, bias), 3), transposed(values, 0, 2, 1, 3), False, False)
    mixed = reshaped(transposed(mixed, 0, 2, 1, 3), -1, attention.embed_dim)
    return product(mixed, stored_weight(attention.out_proj.weight), attention.out_proj.bias)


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
    outputs = product(inputs.values, int8_weight(rotated(weight, inputs.rotation), limit=weight_limit()))
    return ops.add(ops.multiply(outputs, inputs.scales), floats(bias[None]))
