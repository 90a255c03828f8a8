"""The graphs of a Llama language model, for the new tokens of several rows. Both write to the KV cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaModel

from .library import PagedAttention, ops, ov
from .nodes import Value, floats, integers, product, reshaped, stored_weight

LAYOUT = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


def layer_weights(decoder: LlamaModel) -> list[tuple[Tensor, ...]]:
    """Those of each product, in the order that the graphs take them. A step joins its parts, a prefill shares them."""
    products = list[tuple[Tensor, ...]]()
    for layer in list[Any](decoder.layers):
        attention, mlp = layer.self_attn, layer.mlp
        products.append((attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight))
        products += [(one.weight,) for one in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    return products


def prefill_graph(decoder: LlamaModel) -> ov.Model:
    """It gives no scores. Its weights stay as they are: int8 would be no faster here, and would change more answers."""
    inputs, mixed, _ = _layers(decoder, ([*map(stored_weight, parts)] for parts in layer_weights(decoder)))
    return ov.Model([ops.gather(mixed, np.int32(0), np.int32(0))], inputs)


def step_graph(decoder: LlamaModel, weights: Iterator[ov.Node]) -> ov.Model:
    """It gives the scores after each token. `weights` are the layers' and then the head's. A step waits for them."""
    inputs, _, states = _layers(decoder, ([joined] for joined in weights))
    return ov.Model([product(_normalized(states, decoder.norm), next(weights))], inputs)


def _layers(decoder: LlamaModel, weights: Iterator[Sequence[ov.Node]]) -> tuple[list[ov.Node], ov.Node, ov.Node]:
    """The inputs, the last attention's output, and the last layer's."""
    config = decoder.config
    inputs = {"states": ops.parameter([-1, 1, config.hidden_size], np.float32)}
    inputs |= {name: ops.parameter([-1, 1, 1, config.head_dim], np.float32) for name in ("cos", "sin")}
    inputs |= {name: ops.parameter([-1], np.int32) for name in LAYOUT}
    inputs["max_context_len"] = ops.parameter([], np.int32)
    states, layers = inputs["states"], list[Any](decoder.layers)
    for index, layer in enumerate(layers):
        caches = {f"{kind}_cache.{index}": ops.parameter([-1] * 4, ov.Type.dynamic) for kind in ("key", "value")}
        inputs |= caches
        projected = product(_normalized(states, layer.input_layernorm), *next(weights))
        mixed = _attention(projected, layer.self_attn, inputs, [*caches.values()])
        states = ops.add(states, product(mixed, *next(weights)))
        normalized = _normalized(states, layer.post_attention_layernorm)
        gate, up = product(normalized, *next(weights)), product(normalized, *next(weights))
        states = ops.add(states, product(ops.multiply(ops.swish(gate), up), *next(weights)))
    for name, parameter in inputs.items():
        parameter.set_friendly_name(name)
        parameter.output(0).set_names({name})
    return [*inputs.values()], mixed, states


def _normalized(states: Value, norm: Any) -> ov.Node:
    """In the form that OpenVINO joins into one operation."""
    mean = ops.reduce_mean(ops.power(states, floats(2.0)), integers(-1), keep_dims=True)
    scale = ops.power(ops.sqrt(ops.add(mean, floats(norm.variance_epsilon))), floats(-1.0))
    return ops.multiply(floats(norm.weight[None, None]), ops.multiply(states, scale))


def _attention(projected: Value, attention: Any, inputs: dict[str, ov.Node], caches: list[ov.Node]) -> ov.Node:
    size, heads, shared = attention.head_dim, attention.config.num_attention_heads, attention.config.num_key_value_heads
    projected = reshaped(projected, -1, heads + 2 * shared, 1, size)
    turning, values = _split(projected, 1, heads + shared, shared)
    first, second = _split(turning, 3, size // 2, size // 2)
    swapped = ops.concat([ops.multiply(second, floats(-1.0)), first], -1)
    turned = ops.add(ops.multiply(turning, inputs["cos"]), ops.multiply(swapped, inputs["sin"]))
    parts = zip([*_split(turned, 1, heads, shared), values], (heads, shared, shared), strict=True)
    arguments = [*(reshaped(part, -1, count * size) for part, count in parts), *caches]
    arguments += [inputs[name] for name in LAYOUT]
    arguments += _settings(attention.scaling, inputs["max_context_len"])
    node = PagedAttention([one.output(0) for one in arguments])
    for name, value in {"num_k_heads": shared, "num_v_heads": shared, "k_head_size": size, "v_head_size": size}.items():
        node.rt_info[name] = value
    return reshaped(node.output(0), -1, 1, heads * size)


def _split(states: Value, axis: int, *sizes: int) -> list[ov.Output]:
    return ops.variadic_split(states, np.int32(axis), integers(*sizes)).outputs()


def _settings(scale: float, longest: ov.Node) -> list[ov.Node]:
    """Plain causal attention. These inputs change with each minor version of OpenVINO, so the extra names one."""
    zero, no_integers, no_floats = ops.constant(np.int32(0)), integers(), floats(torch.zeros(0))
    window_and_slopes, aggregation, rotation = [zero, no_floats], [no_integers], [no_integers, no_integers, no_floats]
    sparsity, sinks, eviction = [no_floats, zero, zero], [floats(torch.zeros(0, 0, 0, 0))], [zero, *[no_integers] * 3]
    masks = [no_integers, ops.constant(np.zeros(0, np.uint8)), no_integers]
    return [floats(scale), *window_and_slopes, longest, *aggregation, *rotation, *sparsity, *sinks, *eviction, *masks]
