"""The graph of a SigLIP encoder's layers, for the groups of patches of one tile."""

from collections.abc import Iterable

import numpy as np
from transformers import PreTrainedConfig

from ..int8_linear import TINY, rotated, weight_limit
from ..static_int8 import StaticLayer, StaticProduct
from .library import ops, ov
from .nodes import Value, floats, int8_weight, integers, product, reshaped, transposed


def encoder_graph(layers: Iterable[StaticLayer], config: PreTrainedConfig) -> ov.Model:
    """From states (groups, hidden) and a bias (1, 1, 1, groups) on the keys, to the last layer's input and output."""
    inputs = [ops.parameter([-1, config.hidden_size], np.float32), ops.parameter([1, 1, 1, -1], np.float32)]
    states, bias = inputs

    def normalized(states: Value) -> ov.Node:
        return ops.mvn(states, integers(1), True, config.layer_norm_eps, "inside_sqrt")

    for layer in layers:
        before = states
        states = ops.add(states, _attention(normalized(states), bias, layer, config.num_attention_heads))
        inner = ops.gelu(_product(normalized(states), layer.up), "tanh")
        states = ops.add(states, _product_by_token(inner, layer.down))
    return ov.Model([before, states], inputs)


def _attention(states: Value, bias: Value, layer: StaticLayer, heads: int) -> ov.Node:
    """The values are prepared for the next product by their own, since each query's weights on them sum to 1."""
    qkv, out, hidden = layer.qkv, layer.out, len(layer.out.weight)
    weights, biases, rounded = [*qkv.weight.chunk(3)], [*qkv.bias.chunk(3)], _prepared(states, qkv)
    weights[2] = rotated((weights[2].T * out.gain).contiguous(), out.rotation).T
    biases[2] = rotated((biases[2] - out.centre) * out.gain, out.rotation)
    queries, keys, values = (
        reshaped(product(rounded, int8_weight(weight, weight_limit()), own), 1, -1, heads, hidden // heads)
        for weight, own in zip(weights, biases, strict=True)
    )
    scores = ops.matmul(transposed(queries, 0, 2, 1, 3), transposed(keys, 0, 2, 3, 1), False, False)
    mixed = ops.matmul(ops.softmax(ops.add(scores, bias), 3), transposed(values, 0, 2, 1, 3), False, False)
    mixed = _rounded(reshaped(transposed(mixed, 0, 2, 1, 3), -1, hidden), out.limit)
    return product(mixed, int8_weight(out.weight, weight_limit()), out.bias)


def _product(states: Value, own: StaticProduct) -> ov.Node:
    return product(_prepared(states, own), int8_weight(own.weight, weight_limit()), own.bias)


def _product_by_token(states: Value, own: StaticProduct) -> ov.Node:
    """Each token has its own scale. After the activation, a few are far larger than all others."""
    turned = reshaped(_rotated(states, own), -1, len(own.gain))
    most, least = (reduce(turned, integers(1), keep_dims=True) for reduce in (ops.reduce_max, ops.reduce_min))
    scales = ops.maximum(ops.maximum(most, ops.negative(least)), floats(TINY))
    rounded = _rounded(ops.multiply(turned, ops.divide(floats(1.0), scales)), 1.0)
    outputs = product(rounded, int8_weight(own.weight, weight_limit()))
    return ops.add(ops.multiply(outputs, scales), floats(own.bias[None]))


def _prepared(states: Value, own: StaticProduct) -> ov.Node:
    """The rounding comes before the reshaping, so that it joins the rotation."""
    return reshaped(_rounded(_rotated(states, own), own.limit), -1, len(own.gain))


def _rotated(states: Value, own: StaticProduct) -> ov.Node:
    balanced = ops.add(ops.multiply(states, floats(own.gain[None])), floats(-(own.centre * own.gain)[None]))
    return product(reshaped(balanced, -1, len(own.rotation)), floats(own.rotation))


def _rounded(states: Value, limit: float) -> ov.Node:
    low, high = floats(-limit * 128 / 127), floats(limit)
    return ops.fake_quantize(states, low, high, low, high, levels=256)
