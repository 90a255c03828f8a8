"""A language model with linear-attention layers, whose tokens are chosen before the first layer.

Such a layer sums all tokens into a recurrent state. A mask cannot take padding out of that, so no padding enters it.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from ...utils.checks import InputError
from ..batching import send
from ..decoder.batch_layout import Packing
from ..decoder.pruned_cache import EMPTY, LeanLinearCacheLayer, cached_tokens, is_dynamic, lean_layer
from ..decoder.pruned_pass import DecoderInputs, MediaTokens
from ..decoder.pruning_decoder import LeanLlamaOutput, ids_or_embeds
from ..pruning.budget import BEFORE_LAYERS
from ..pruning.methods import Pruning, read_settings
from ..pruning.settings import MANY_TOKENS, NoPruning, PruningSettings, ResolvedPruning
from ..qwen_vl.qwen_decoder import QwenVLDecoder


def require_early_choice(settings: PruningSettings | None, depth: int) -> None:
    if settings is None or not settings.drops_tokens:
        return
    if any(step.layer != BEFORE_LAYERS for step in settings.plan(MANY_TOKENS, depth)):
        raise InputError(
            f"With these settings, method {settings.method!r} chooses tokens between layers, by their attention or "
            "keys. Most of this model's layers have linear attention, which has neither. Use a method that chooses "
            "before the first layer: 'divprune', 'visionzip' or 'random'."
        )


class HybridLayer(GradientCheckpointingLayer):
    """Goes before a stock layer of either kind of attention. Given a `packing`, it computes only real tokens."""

    attention_class: ClassVar[type]
    linear_class: ClassVar[type]

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if self.block_type == "linear_attention":
            self.linear_attn = self.linear_class(config, layer_idx)
        else:
            self.self_attn = self.attention_class(config, layer_idx)

    def forward(
        self: Any,  # with the modules of the stock layer
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        packing: Packing | None = None,
        **kwargs: object,
    ) -> Tensor:
        is_linear = self.block_type == "linear_attention"
        if "stage" in kwargs:  # a pruned pass, whose masks are for full attention, and in which no layer has a stage
            del kwargs["stage"]
            attention_mask = None if is_linear else attention_mask
        if is_linear and isinstance(cached := lean_layer(cache, self.linear_attn.layer_idx), LeanLinearCacheLayer):
            cached.count(hidden_states)
        kwargs |= {"attention_mask": attention_mask, "cache": cache}
        if packing is None:
            return super().forward(hidden_states, **kwargs)
        return packing.unpack(super().forward(packing.pack(hidden_states), packing=packing, **kwargs))


def by_length(
    attend: Callable[..., Tensor], layer: int, tokens: Tensor, packing: Packing, cache: Cache | None
) -> Tensor:
    """Linear attention on packed `tokens`, in one call for all rows of a length."""
    rows, cached = [*tokens[0].split(packing.lengths)], lean_layer(cache, layer)
    groups = [np.flatnonzero(np.equal(packing.lengths, length)) for length in sorted({*packing.lengths} - {0})]
    caches: list[Cache | None] = [None] * len(groups)
    if isinstance(cached, LeanLinearCacheLayer):
        indices = [send(members, tokens.device) for members in groups]
        parts = [*map(cached.select_rows, indices)]
        caches = [Cache(layers=[part] * (layer + 1)) for part in parts]
    for members, own in zip(groups, caches, strict=True):
        outputs = attend(hidden_states=torch.stack([rows[member] for member in members]), cache=own)
        for member, states in zip(members, outputs, strict=True):
            rows[member] = states
    if isinstance(cached, LeanLinearCacheLayer):
        for chosen, part in zip(indices, parts, strict=True):
            cached.put_rows(chosen, part, packing.batch)
    return torch.cat(rows)[None]


class HybridDecoder(QwenVLDecoder):
    def prunes(self, inputs: DecoderInputs, visual_mask: Tensor | None, pruning: Pruning | None) -> bool:
        """A pruned model packs the rows of text alone too."""
        if visual_mask is None and pruning is not None and not isinstance(inputs.cache, StaticCache):
            return _may_be_padded(inputs) and read_settings(pruning).prunes
        return super().prunes(inputs, visual_mask, pruning)

    def static_obstacle(self, cache: Cache, length: int) -> str:
        return (
            "A pruned static cache has no room for the recurrent state of linear attention. "
            'Use the default cache, or pruning={"method": "none"}.'
        )

    def run_stock(self, inputs: DecoderInputs, media: MediaTokens, **kwargs: object) -> BaseModelOutputWithPast:
        """After cached tokens, padding on the left too would enter the stock model's state."""
        self._give_layers(inputs.cache)
        if is_dynamic(inputs.cache) and _may_be_padded(inputs) and cached_tokens(inputs.cache):
            return self._run_pruned(inputs, media, None, **kwargs)
        return super().run_stock(inputs, media, **kwargs)

    def _run_pruned(
        self, inputs: DecoderInputs, media: MediaTokens, pruning: Pruning | None, *args: Any, **kwargs: Any
    ) -> LeanLlamaOutput:
        self._give_layers(inputs.cache)
        _require_same_past(inputs)
        if pruning is None:
            pruning = NoPruning() if _may_be_padded(inputs) else None
        else:
            settings = pruning.tokens if isinstance(pruning, ResolvedPruning) else read_settings(pruning)
            require_early_choice(settings, self.config.num_hidden_layers)
        return super()._run_pruned(inputs, media, pruning, *args, **kwargs)

    def _give_layers(self, cache: Cache | None) -> None:
        """A cache that was made without a config does not know which layers are linear."""
        if isinstance(cache, DynamicCache) and not cache.layers:
            cache.layers[:] = DynamicCache(config=self.config).layers


def _may_be_padded(inputs: DecoderInputs) -> bool:
    """Off the CPU, a decoding step's mask is not read, since that would wait for the device."""
    mask, width = inputs.attention_mask, ids_or_embeds(inputs.input_ids, inputs.inputs_embeds).shape[1]
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return False
    return not mask[:, -width:].all() if mask.is_cpu else width > 1


def _require_same_past(inputs: DecoderInputs) -> None:
    mask, first = inputs.attention_mask, lean_layer(inputs.cache, 0)
    if first is None or (past := first.metadata) is None or not isinstance(mask, Tensor):
        return
    is_cheap = past.columns.is_cpu or mask.shape[-1] > past.length + 1
    fits = mask.ndim == 2 and len(mask) == len(past.columns) and mask.shape[1] > past.length  # else it is refused later
    if is_cheap and fits and not torch.equal(past.visible(mask.to(past.columns.device).bool()), past.columns != EMPTY):
        raise InputError(
            "The attention_mask hides cached tokens, which the recurrent state of linear attention cannot forget. "
            "Keep the earlier calls' mask, or start with a new cache."
        )
