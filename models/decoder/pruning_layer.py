"""What a Llama-like decoder layer gains: it scores, drops and recycles visual tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, eager_attention_forward
from transformers.utils.deprecation import deprecate_kwarg

from ...utils.checks import InputError
from ..pruning.rows import PROFILER_LABEL, Rows
from ..pruning.settings import PruningSettings
from ..pruning.stages import LayerStates, shorten
from .batch_layout import Packing
from .lean_block import Attend, Turn, attend_causally, run_block
from .step_attention import attend_by_key_head

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines


class NextLayer(NamedTuple):
    """The layer after a stage, for a method that scores with that layer's queries and keys."""

    layer: "PruningLayer"
    rotation: Rotation
    past_keys: Tensor | None


@dataclass(frozen=True, eq=False)
class Stage:
    """The order to prune, given to one layer for one call."""

    settings: PruningSettings
    rows: Rows
    past_visible: Tensor | None  # (batch, past), of the layer that scores
    next_layer: NextLayer | None = None


@dataclass(eq=False)
class Heads:
    """Where attention leaves its queries and keys. A list would be copied by accelerate's hooks on its way there."""

    queries_and_keys: tuple[Tensor, ...] = ()


class PruningAttention:
    """Goes before a stock attention class that computes what Llama's does, with or without norms on its heads.

    Given a `packing`, it projects only real tokens, and leaves its queries and keys in `seen`.
    """

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Rotation | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        packing: Packing | None = None,
        seen: Heads | None = None,
        by_key_head: bool = False,
        **kwargs: object,
    ) -> tuple[Tensor | None, ...]:
        if by_key_head and packing is None:
            packing = Packing(None, *hidden_states.shape[:2])
        if packing is None or position_embeddings is None:
            named = {"position_embeddings": position_embeddings, "attention_mask": attention_mask, "cache": cache}
            return super().forward(hidden_states, **named, **kwargs)  # type: ignore[misc]
        queries, keys, values = (
            packing.unpack(project(hidden_states)).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )  # (batch, heads, width, head_dim)
        if hasattr(self, "q_norm"):
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries, keys = apply_rotary_pos_emb(queries, keys, *position_embeddings)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        if seen is not None:
            seen.queries_and_keys = queries, keys
        if by_key_head:
            mixed = attend_by_key_head(queries, keys, values, attention_mask, self.scaling)
            return self.o_proj(packing.pack(mixed.flatten(2))), None
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.attention_dropout if self.training else 0.0
        mixed, weights = attend(
            self, queries, keys, values, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        return self.o_proj(packing.pack(mixed.flatten(2))), weights


class PruningLayer(GradientCheckpointingLayer):
    """Goes before a stock decoder layer, which can then shorten its own output. It adds no weights and no state."""

    attention_class: ClassVar[type]
    has_llama_block: ClassVar[bool] = False  # whether `run_block` computes what the stock layer does

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.self_attn = self.attention_class(config, layer_idx)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self: Any,  # with the modules of whichever stock layer follows
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = False,
        position_embeddings: Rotation | None = None,
        packing: Packing | None = None,
        stage: Stage | None = None,
        turn: Turn | None = None,
        attend: Attend | None = None,
        **kwargs: object,
    ) -> Tensor | tuple[Tensor, Rows]:
        """Run on, and cache, all input tokens. With a `stage`, return the shortened output and its rows.

        A `turn` allows the lean block, and `attend` then takes the place of the cache and the mask.
        """
        if turn is not None and packing is None and stage is None:
            attend = attend or partial(self._attend_cached, cache, attention_mask, bool(kwargs.get("by_key_head")))
            return run_block(self, hidden_states, turn, attend)
        kwargs |= {"attention_mask": attention_mask, "cache": cache, "position_embeddings": position_embeddings}
        kwargs |= {"position_ids": position_ids, "use_cache": use_cache}
        if packing is None and stage is None:
            return super().forward(hidden_states, **kwargs)
        packing, seen = packing or Packing(None, *hidden_states.shape[:2]), Heads()
        outputs = packing.unpack(super().forward(packing.pack(hidden_states), packing=packing, seen=seen, **kwargs))
        if stage is None:
            return outputs
        with record_function(PROFILER_LABEL):
            queries, keys = seen.queries_and_keys
            return self._prune(stage, outputs, queries, keys, position_embeddings)

    def _attend_cached(self, cache: Cache | None, mask: Tensor | None, by_key_head: bool, *heads: Tensor) -> Tensor:
        if cache is not None:
            heads = heads[0], *cache.update(heads[1], heads[2], self.self_attn.layer_idx)
        return attend_causally(self.self_attn, heads, mask, by_key_head)

    @torch.no_grad()
    def queries_and_keys(
        self: Any, states: Tensor, rotation: Rotation, past_keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What this layer would attend with, on the device of `states`."""
        attention, normed, parts = self.self_attn, self.input_layernorm(states), []
        for name in "qk":
            heads = getattr(attention, f"{name}_proj")(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            parts.append(getattr(attention, f"{name}_norm", nn.Identity())(heads).to(states.device))
        queries, keys = apply_rotary_pos_emb(*parts, *rotation)
        return queries, keys if past_keys is None else torch.cat([past_keys.to(keys), keys], dim=2)

    def _prune(
        self, stage: Stage, outputs: Tensor, queries: Tensor, keys: Tensor, rotation: Rotation | None
    ) -> tuple[Tensor, Rows]:
        attention = self.self_attn
        if stage.next_layer is not None:
            layer, (cosines, sines), past_keys = stage.next_layer
            rotation = cosines.to(outputs.device), sines.to(outputs.device)
            queries, keys = layer.queries_and_keys(outputs, rotation, past_keys)
        seen = LayerStates(
            outputs,
            all_heads(queries, attention.q_proj, attention.config.num_attention_heads),
            all_heads(keys, attention.k_proj, attention.config.num_key_value_heads),
            attention.scaling,
            None if stage.past_visible is None else stage.past_visible.to(outputs.device),
            rotation and (rotation[0].expand(len(outputs), -1, -1), rotation[1].expand(len(outputs), -1, -1)),
        )
        return shorten(stage.settings, attention.layer_idx, stage.rows, seen)


def all_heads(states: Tensor, projection: nn.Module, heads: int) -> Tensor:
    """From this rank's queries or keys (batch, heads, length, head_dim), those of all `heads`, without gradients."""
    if states.shape[1] == heads:
        return states
    from torch.distributed.tensor import DTensor, Shard  # not every build of torch has it

    weight = projection.weight
    if not isinstance(weight, DTensor):
        raise InputError(
            f"This layer computes {states.shape[1]} of its {heads} heads, and pruning cannot reach the others. "
            "For tensor parallelism, load the model with transformers' distributed_config."
        )
    placements = [Shard(1) if placement.is_shard() else placement for placement in weight.placements]
    return DTensor.from_local(states.detach().contiguous(), weight.device_mesh, placements).full_tensor()
