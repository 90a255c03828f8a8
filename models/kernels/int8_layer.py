"""A Llama layer's decoding step in int8, in as few operations as it can be: they cost as much as its products."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import Cache

from ..decoder.modeling_llama import LeanLlamaDecoderLayer
from ..decoder.pruning_layer import Rotation
from ..decoder.step_attention import attend_by_key_head, is_step
from .int8_linear import FEW_TOKENS, Int8Linear, Int8Weight

JOINED = (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))  # projections that have one input


class Int8LlamaLayer(LeanLlamaDecoderLayer):
    """Anything but a plain step on a cache runs as in its base class."""

    joined: list[Int8Weight] | None

    @classmethod
    def like(cls, layer: LeanLlamaDecoderLayer) -> Self:
        """A shallow copy."""
        twin = cls.__new__(cls)
        vars(twin).update(layer.__getstate__(), joined=None)
        return twin

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        mask, cache, (rows, width, _) = kwargs.get("attention_mask"), kwargs.get("cache"), hidden_states.shape
        is_short = cache is not None and 0 < rows * width <= FEW_TOKENS and is_step(hidden_states, mask)
        is_plain = not args and kwargs.get("packing") is None and kwargs.get("stage") is None
        if is_short and is_plain and self._runs_plainly(hidden_states) and (weights := self._joined_weights()):
            return self._step(weights, hidden_states, mask, kwargs["cache"], kwargs["position_embeddings"])
        return super().forward(hidden_states, *args, **kwargs)

    def _runs_plainly(self, states: Tensor) -> bool:
        is_traced = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()
        return (
            states.is_cpu and not (is_traced or self.training) and self.self_attn.config._attn_implementation == "sdpa"
        )

    def _joined_weights(self) -> list[Int8Weight] | None:
        """None if a projection has a bias, or an adapter has wrapped it."""
        attention, mlp = self.self_attn, self.mlp
        linears: list[nn.Linear] = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        linears += mlp.gate_proj, mlp.up_proj, mlp.down_proj
        if not all(type(one) is Int8Linear and one.bias is None for one in linears):
            return None
        parts = [[one.weight for one in linears[part]] for part in JOINED]
        if not self.joined or not all(one.stamp.holds_for(*own) for one, own in zip(self.joined, parts, strict=True)):
            self.joined = [Int8Weight(*own) for own in parts]
        return self.joined

    def _step(
        self, weights: list[Int8Weight], inputs: Tensor, mask: Tensor | None, cache: Cache, rotation: Rotation
    ) -> Tensor:
        (qkv, output, gate_up, down), states = weights, inputs.float()
        projected = qkv.linear(_normalized(states, self.input_layernorm), None).to(inputs.dtype)
        states = output.linear(self._attend(projected, mask, cache, rotation).float(), None).add_(states)
        gate, up = gate_up.linear(_normalized(states, self.post_attention_layernorm), None).chunk(2, -1)
        return down.linear(self.mlp.act_fn(gate).mul_(up), None).add_(states).to(inputs.dtype)

    def _attend(self, projected: Tensor, mask: Tensor | None, cache: Cache, rotation: Rotation) -> Tensor:
        attention, (rows, width, _), (cos, sin) = self.self_attn, projected.shape, rotation
        size, groups = attention.head_dim, attention.num_key_value_groups
        heads = projected.view(rows, width, -1, size).transpose(1, 2)
        shared = heads.shape[1] // (groups + 2)
        turning, values = heads[:, :-shared], heads[:, -shared:]
        first, second = turning.chunk(2, -1)
        turned = torch.addcmul(turning * cos[:, None], torch.cat([-second, first], -1), sin[:, None])
        keys, values = cache.update(turned[:, -shared:], values, attention.layer_idx)
        return attend_by_key_head(turned[:, :-shared], keys, values, mask, attention.scaling).flatten(2)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"joined": None}  # packed weights cannot be copied


def _normalized(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, states.shape[-1:], norm.weight.float(), norm.variance_epsilon)
