"""What goes before Qwen3.5's stock classes, with experts or without."""

from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb, eager_attention_forward

from ...utils.checks import InputError
from ..decoder.batch_layout import Packing
from ..decoder.pruned_cache import CANNOT_GO_BACK
from ..decoder.pruning_layer import Rotation
from ..qwen_vl.qwen_decoder import QwenVLGenerationMixin
from .hybrid_decoder import by_length


class GatedAttention:
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None,
        cache: Cache | None = None,
        packing: Packing | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Given a `packing`, it projects only real tokens. Each head's queries come with a gate for its output."""
        if packing is None:
            return super().forward(hidden_states, position_embeddings, attention_mask, cache=cache, **kwargs)  # type: ignore[misc]
        queries, gates = self.q_proj(hidden_states).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        queries, keys, values = (
            packing.unpack(part).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for part in (queries.flatten(2), self.k_proj(hidden_states), self.v_proj(hidden_states))
        )  # (batch, heads, width, head_dim)
        queries, keys = apply_rotary_pos_emb(self.q_norm(queries), self.k_norm(keys), *position_embeddings)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        kwargs |= {"dropout": self.attention_dropout if self.training else 0.0, "scaling": self.scaling}
        mixed, weights = attend(self, queries, keys, values, attention_mask, **kwargs)
        return self.o_proj(packing.pack(mixed.flatten(2)) * gates.flatten(2).sigmoid()), weights


class PackedDeltaNet:
    def forward(
        self: Any, hidden_states: Tensor, cache: Cache | None = None, packing: Packing | None = None, **kwargs: Any
    ) -> Tensor:
        if packing is None:
            return super().forward(hidden_states, cache=cache, **kwargs)  # type: ignore[misc]
        return by_length(super().forward, self.layer_idx, hidden_states, packing, cache)  # type: ignore[misc]


class HybridGenerationMixin(QwenVLGenerationMixin):
    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> object:
        if (call := kwargs["model_kwargs"].get("generate_call")) and not call.is_stock:
            raise InputError(f"{CANNOT_GO_BACK} A rejected draft would need that. Leave out drafts and assistants.")
        return super()._get_candidate_generator(*args, **kwargs)
