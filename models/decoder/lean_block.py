"""Llama's block in fewer operations. In half precision it rounds a little unlike the stock one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .step_attention import attend_by_key_head

# From (batch, heads, width, head_dim) to (batch, width, heads, head_dim).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Turn(NamedTuple):
    """RoPE for (batch, width, heads, head_dim). The sines carry the signs that rotating a head's halves needs."""

    cosines: Tensor
    sines: Tensor

    @classmethod
    def of(cls, cosines: Tensor, sines: Tensor) -> "Turn":
        first, second = sines.chunk(2, -1)
        return cls(cosines[:, :, None], torch.cat([-first, second], -1)[:, :, None])

    def apply(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cosines, heads.roll(heads.shape[-1] // 2, -1), self.sines)


def run_block(layer: Any, inputs: Tensor, turn: Turn, attend: Attend) -> Tensor:
    """Plain linear layers get a matrix, which spares each of them two reshapes. Adapters and experts need the rows."""
    own = layer._modules  # as attributes, each would take as long to find as a kernel takes to launch
    attention, mlp = own["self_attn"]._modules, own["mlp"]
    is_plain = "down_proj" in mlp._modules and not any(map(_has_parts, (*attention.values(), *mlp._modules.values())))
    states, shape = inputs.flatten(0, 1) if is_plain else inputs, (*inputs.shape[:2], -1, own["self_attn"].head_dim)
    normed = normalized(own["input_layernorm"], states)
    queries, keys = attention["q_proj"](normed).view(shape), attention["k_proj"](normed).view(shape)
    if "q_norm" in attention:
        queries, keys = normalized(attention["q_norm"], queries), normalized(attention["k_norm"], keys)
    values = attention["v_proj"](normed).view(shape)
    mixed = attend(turn.apply(queries).transpose(1, 2), turn.apply(keys).transpose(1, 2), values.transpose(1, 2))
    states = states + attention["o_proj"](mixed.reshape(*states.shape[:-1], -1))
    return (states + mlp(normalized(own["post_attention_layernorm"], states))).view(inputs.shape)


def _has_parts(module: nn.Module) -> bool:
    return len(module._modules) > 0


def attend_causally(attention: Any, heads: tuple[Tensor, ...], mask: Tensor | None, by_key_head: bool) -> Tensor:
    queries, keys, values = heads
    if by_key_head:
        return attend_by_key_head(queries, keys, values, mask, attention.scaling)
    if attention.num_key_value_groups > 1:  # transformers knows which devices take shared key heads
        return sdpa_attention_forward(attention, queries, keys, values, mask, scaling=attention.scaling)[0]
    is_causal = True if mask is None and queries.shape[2] > 1 else False  # noqa: SIM210  # SDPA takes no symbolic bool
    mixed = scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal, scale=attention.scaling)
    return mixed.transpose(1, 2)


def normalized(norm: Any, states: Tensor) -> Tensor:
    """By torch's fused kernel, unless offloading, sharding or an adapter has changed the module."""
    is_plain = "variance_epsilon" in norm.__dict__ and "forward" not in norm.__dict__ and not norm._forward_pre_hooks
    if is_plain and (weight := norm.weight).dtype == states.dtype:
        return rms_norm(states, weight.shape, weight, norm.variance_epsilon)
    return norm(states)
