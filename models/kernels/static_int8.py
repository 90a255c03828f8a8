"""A SigLIP encoder's products, prepared for inputs that are rounded to int8 on a fixed scale.

The inputs are centred, balanced against the weights as in SmoothQuant (Xiao et al., ICML 2023), and rotated as in QuaRot
(Ashkboos et al., NeurIPS 2024). None of that changes a product. It spreads outliers, so that a scale which was measured
on a few images suits others.
"""

from collections.abc import Iterable, Iterator
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from ..vision.group_layers import attend, fast_gelu
from .int8_linear import hadamard, rotated

ROTATED = 64  # channels that are rotated together
HEADROOM = 1.25  # beyond the largest input that was seen
FLOOR = 0.5  # of the median, added to each channel's size: one that is quiet on a few images may be loud on others


class StaticProduct(NamedTuple):
    """`linear(rotated((inputs - centre) * gain), weight, bias)`. The rotated inputs lie within `limit` of 0."""

    centre: Tensor
    gain: Tensor
    rotation: Tensor
    limit: float
    weight: Tensor
    bias: Tensor


class StaticLayer(NamedTuple):
    """The norms' weights and the attention's scale are folded into the products that follow them."""

    qkv: StaticProduct
    out: StaticProduct
    up: StaticProduct
    down: StaticProduct


def calibrated_layers(layers: Iterable[Any], states: Tensor) -> Iterator[StaticLayer]:
    """`states` are embedded tiles (tiles, patches, hidden), which go through the layers in their own dtype."""
    for layer in layers:
        attention, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
        weight, bias = _after_norm(layer.layer_norm1, attention.q_proj, attention.k_proj, attention.v_proj)
        for queries in (weight[: attention.embed_dim], bias[: attention.embed_dim]):
            queries *= attention.scale
        qkv, projected = _calibrated(_normalized(states, layer.layer_norm1), weight, bias, ROTATED)
        heads = projected.unflatten(2, (3, -1, size)).permute(0, 2, 3, 1, 4)[:, :, None]
        mixed = torch.cat([attend(*tile, None, 1.0) for tile in heads]).transpose(1, 2).flatten(2)
        out, attended = _calibrated(mixed, attention.out_proj.weight, attention.out_proj.bias, size)
        states = states + attended
        up, inner = _calibrated(
            _normalized(states, layer.layer_norm2), *_after_norm(layer.layer_norm2, mlp.fc1), ROTATED
        )
        down, added = _calibrated(fast_gelu(inner), mlp.fc2.weight, mlp.fc2.bias, ROTATED)
        states = states + added
        yield StaticLayer(qkv, out, up, down)


def _normalized(states: Tensor, norm: nn.LayerNorm) -> Tensor:
    return layer_norm(states, states.shape[-1:], eps=norm.eps)


def _after_norm(norm: nn.LayerNorm, *linears: nn.Linear) -> tuple[Tensor, Tensor]:
    """The weight and bias of one product in place of these, and of the norm's own."""
    weight, bias = (torch.cat([getattr(one, name) for one in linears]).float() for name in ("weight", "bias"))
    return weight * norm.weight.float(), bias + weight @ norm.bias.float()


def _calibrated(inputs: Tensor, weight: Tensor, bias: Tensor, block: int) -> tuple[StaticProduct, Tensor]:
    """Also gives its outputs."""
    outputs = linear(inputs, weight.to(inputs), bias.to(inputs))
    rows, weight = inputs.flatten(0, 1).to(torch.float32, copy=True), weight.float()
    centre, rotation = rows.mean(0), hadamard(gcd(rows.shape[1], block, ROTATED))
    spread, effect = rows.sub_(centre).square().mean(0).sqrt(), weight.square().mean(0).sqrt()
    gain = (_floored(effect) / _floored(spread)).sqrt()
    limit = HEADROOM * float(rotated(rows.mul_(gain), rotation).abs_().max())
    prepared = rotated(weight / gain, rotation), bias.float() + weight @ centre
    return StaticProduct(centre, gain, rotation, limit, *prepared), outputs


def _floored(sizes: Tensor) -> Tensor:
    return sizes + FLOOR * sizes.median() + 1e-12
