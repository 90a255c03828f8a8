"""What a Llama-like language model gains: it runs pruning layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, StaticCache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ...utils.checks import InputError
from ..batching import eager_only, on_host
from ..pruning.methods import Pruning, read_settings
from ..pruning.report import StageReport
from ..pruning.rows import PROFILER_LABEL
from ..pruning.settings import NoPruning, ResolvedPruning
from ..pruning.single_row import suits
from .batch_layout import Layout, Packing
from .lean_block import Turn
from .pruned_cache import cached_tokens, is_pruned, require_dynamic
from .pruned_pass import DecoderInputs, MediaTokens, PrunedPass
from .pruning_layer import NextLayer, PruningLayer, Rotation
from .row_pass import RowPass
from .slot_cache import SlotCache
from .static_cache import adopt_static, cache_obstacle, move_to_static, static_layers, to_dynamic
from .static_pass import StaticPass
from .step_attention import is_step

# `PruningAttention` computes Llama's attention, and `PruningDecoder` has its embeddings, its one rotation and its mask.
# These language models have been compared with their stock classes.
LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3", "megrezo"}
LLAMA_LIKE |= {f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")}
LLAMA_LIKE |= {"qwen3_5_text", "qwen3_5_moe_text"}  # their layers have attention of their own


@dataclass
class LeanLlamaOutput(BaseModelOutputWithPast):
    """After pruning, `kept_mask` (batch, length) marks the positions that have an output. Stages are per row."""

    kept_mask: Tensor | None = None
    stages: tuple[tuple[StageReport, ...], ...] | None = None
    audio_stages: tuple[tuple[StageReport, ...], ...] | None = None


class PruningDecoder(PreTrainedModel):
    """Goes before a stock Llama-like model. With nothing to prune, the stock `forward` runs."""

    layer_class: ClassVar[type]
    rotary_class: ClassVar[type]

    def __init__(self, config: PreTrainedConfig) -> None:
        if config.model_type not in LLAMA_LIKE:
            raise InputError(
                f"A {config.model_type!r} language model is not known to attend as Llama does, so pruning could be "
                f"silently wrong. These are: {', '.join(sorted(LLAMA_LIKE))}."
            )
        PreTrainedModel.__init__(self, config)  # the stock model's would build a second set of layers
        self.padding_idx, self.vocab_size = config.pad_token_id, config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        layers = [self.layer_class(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)
        self.norm = type(layers[0].input_layernorm)(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = self.rotary_class(config=config)
        self.has_sliding_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        self.gradient_checkpointing, self._attn_implementation = False, config._attn_implementation
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    @merge_with_config_defaults
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        visual_mask: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        pruning: Pruning | None = None,
        skipped_mask: Tensor | None = None,
        attention_stats: Tensor | None = None,
        audio_mask: Tensor | None = None,
        mrope_offsets: Tensor | None = None,
        deepstack_features: Tensor | None = None,
        row_lengths: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """The masks are (batch, length), and the other added tensors (batch, length, size).

        Args:
            visual_mask: The tokens to prune.
            prompt_mask: Only these tokens score the visual ones.
            skipped_mask: Tokens to treat as if they were not there.
            attention_stats: From `compute_attention_stats`.
            audio_mask: The tokens to prune if the settings have `audio_keep`.
            mrope_offsets: From `mrope_offsets_of`.
            deepstack_features: What is added after each of the first layers, concatenated.
            row_lengths: On a `SlotCache`, how many of each row's tokens are not padding, which is on the right.
        """
        if isinstance(cache, SlotCache):
            states = embed(self.embed_tokens, input_ids, inputs_embeds)
            return self._run_slots(states, cache, position_ids, row_lengths, deepstack_features)
        inputs = DecoderInputs(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache)
        masks = visual_mask, prompt_mask, skipped_mask, audio_mask
        media = MediaTokens(*masks, attention_stats, mrope_offsets, deepstack_features)
        prunes = self.prunes(inputs, visual_mask, pruning)
        is_stock = isinstance(pruning, ResolvedPruning) and not pruning.settings.prunes
        if static_layers(cache) or (prunes and isinstance(cache, StaticCache)):
            return self._run_static(inputs, media, (pruning or {}) if prunes else None, **kwargs)
        if not prunes and not is_pruned(cache):
            return self.run_stock(inputs, media, **kwargs)
        if use_cache and cache is None:
            inputs = inputs._replace(cache=DynamicCache(config=self.config))
        if inputs.cache is not None:
            require_dynamic(inputs.cache)
        self._refuse_what_cannot_work(inputs.cache, kwargs)
        return self._run_pruned(inputs, media, (pruning or {}) if prunes else None, is_stock=is_stock, **kwargs)

    def prunes(self, inputs: DecoderInputs, visual_mask: Tensor | None, pruning: Pruning | None) -> bool:
        """Whether this call lays its rows out anew."""
        return visual_mask is not None and read_settings(pruning).prunes

    def _run_slots(
        self,
        states: Tensor,
        cache: SlotCache,
        position_ids: Tensor | None,
        row_lengths: Sequence[int] | None,
        deepstack_features: Tensor | None,
    ) -> BaseModelOutputWithPast:
        """Tokens that are not pruned: a prompt that is short already, or a decoding step."""
        packing = None if row_lengths is None else Packing.of(np.array(row_lengths), states.shape[1], states.device)
        added = () if deepstack_features is None else deepstack_features.split(states.shape[2], dim=2)
        for index, layer in enumerate(self.layers[: self.config.num_hidden_layers]):
            if cache.starts_stage(index):
                mask = cache.enter_stage(index, states, str(self.config._attn_implementation))
                positions = cache.next_positions(index, states) if position_ids is None else position_ids
                rotation = self.rotary_emb(states, positions.to(states.device))
                kernel = {} if cache.is_stock else self._kernels(states, mask, rotation)
            states = layer(
                states,
                attention_mask=mask,
                position_embeddings=rotation,
                cache=cache,
                packing=packing,
                stage=None,
                **kernel,
            )
            if index < len(added):
                states = states + added[index].to(states)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(states))

    @property
    def has_lean_blocks(self) -> bool:
        is_plain = self.config._attn_implementation == "sdpa" and not self.training
        return is_plain and getattr(self.layer_class, "has_llama_block", False)

    def _kernels(self, states: Tensor, mask: object, rotation: Rotation) -> dict[str, object]:
        """The layers' options for the lean block and for `attend_by_key_head`, where they serve."""
        if not self.has_lean_blocks:
            return {}
        is_shared = self.config.num_key_value_heads < self.config.num_attention_heads
        return {"turn": Turn.of(*rotation), "by_key_head": states.is_cpu and is_shared and is_step(states, mask)}

    def _run_static(
        self, inputs: DecoderInputs, media: MediaTokens, pruning: Pruning | None, **kwargs: object
    ) -> LeanLlamaOutput:
        """Text after a prefill is a decoding step, which compiles to one graph."""
        cache, layers = cast(Cache, inputs.cache), static_layers(inputs.cache)
        self._refuse_what_cannot_work(cache, kwargs)
        if not layers or not layers[0].is_initialized or media.visual is not None:
            return self._prefill_static(inputs, media, pruning, **kwargs)
        states = embed(self.embed_tokens, inputs.input_ids, inputs.inputs_embeds)
        if (
            states.device.type == "cpu" and not torch.compiler.is_compiling()
        ):  # elsewhere, reading the length would wait
            self._require_static_fit(cache, states)
        run = StaticPass(self.config, states, inputs, media)
        return self._scatter_outputs(run, self._run_layers(run, states, return_dict=True, **kwargs))

    @eager_only("Pruning reads the prompt to size each stage. Compile without fullgraph, or only the decoding steps.")
    def _prefill_static(
        self, inputs: DecoderInputs, media: MediaTokens, pruning: Pruning | None, **kwargs: object
    ) -> LeanLlamaOutput:
        cache = cast(Cache, inputs.cache)
        self._require_static_fit(cache, ids_or_embeds(inputs.input_ids, inputs.inputs_embeds))
        adopt_static(cache)
        layers = static_layers(cache)
        if pruning is None and not layers[0].is_initialized:  # the first call lays the rows out, also of text alone
            pruning = NoPruning()
        dynamic = to_dynamic(layers)
        outputs = self._run_pruned(
            inputs._replace(cache=dynamic), media, pruning, cache.get_max_length(), False, **kwargs
        )
        move_to_static(dynamic, layers)
        outputs.cache = cache
        return outputs

    def _require_static_fit(self, cache: Cache, tokens: Tensor) -> None:
        if reason := self.static_obstacle(cache, int(cache.get_seq_length()) + tokens.shape[1]):
            raise InputError(reason)

    def static_obstacle(self, cache: Cache, length: int) -> str | None:
        """Why this `StaticCache` cannot take a pruned sequence of `length` tokens, if it cannot."""
        if self.config._attn_implementation not in ("sdpa", "eager"):
            return (
                f"While pruning, a static cache hides its empty slots by a 4-D mask, which "
                f'{self.config._attn_implementation} does not take. Load with attn_implementation="sdpa".'
            )
        limit = cache.get_max_length()
        if (reason := cache_obstacle(cache) or self.window_obstacle(max(length, limit))) or length <= limit:
            return reason
        return f"The StaticCache has max_cache_len={limit}, and the sequence needs {length}. Pruned tokens count too."

    @eager_only("Pruning reads the prompt to size each stage. Compile without fullgraph.")
    def _run_pruned(
        self,
        inputs: DecoderInputs,
        media: MediaTokens,
        pruning: Pruning | None,
        max_cache_len: int | None = None,  # of the static cache that will take the result
        is_stock: bool = False,
        **kwargs: object,
    ) -> LeanLlamaOutput:
        states = embed(self.embed_tokens, inputs.input_ids, inputs.inputs_embeds)
        if reason := self.window_obstacle(cached_tokens(inputs.cache) + states.shape[1]):
            raise InputError(reason)
        if pruning is not None and not isinstance(pruning, ResolvedPruning):
            pruning = ResolvedPruning.of(read_settings(pruning), self.config.num_hidden_layers)
        if pruning is not None and suits(pruning) and self._is_single_prompt(states, inputs, kwargs):
            mask, positions, *masks, offsets = on_host(*inputs[1:3], *media[:3], media.mrope_offsets)
            if mask is None or mask.numpy().all():
                media = MediaTokens(masks[0], masks[1], masks[2], None, media.attention_stats, offsets, media[-1])
                return self._run_row(states, inputs._replace(position_ids=positions), media, pruning, max_cache_len)
        run = PrunedPass(self.config, states, inputs, media)
        run.is_stock = is_stock
        if pruning is not None:
            with record_function(PROFILER_LABEL):
                states = run.start_pruning(pruning, states)
        return self._scatter_outputs(run, self._run_layers(run, states, return_dict=True, **kwargs))

    def _is_single_prompt(self, states: Tensor, inputs: DecoderInputs, kwargs: Mapping[str, object]) -> bool:
        """On one device and an empty cache, and with no output but the last states."""
        mask, is_spread = inputs.attention_mask, hasattr(self.layers[0], "_hf_hook")
        if len(states) > 1 or cached_tokens(inputs.cache) or torch.is_grad_enabled() or is_spread:
            return False
        is_plain = mask is None or getattr(mask, "shape", None) == states.shape[:2]
        return is_plain and self.has_lean_blocks and not self._records_layers(kwargs)

    def _records_layers(self, kwargs: Mapping[str, object]) -> bool:
        names = "output_attentions", "output_hidden_states"
        return any(getattr(self.config, name) if kwargs.get(name) is None else kwargs[name] for name in names)

    def _run_row(
        self, states: Tensor, inputs: DecoderInputs, media: MediaTokens, pruning: ResolvedPruning, limit: int | None
    ) -> LeanLlamaOutput:
        run, room = RowPass(self.config, states.shape[1], inputs, media, pruning), limit and limit - states.shape[1]
        last, layout, reports = run.run(self, states, inputs.cache, room)
        states, kept = layout.scatter_to_input(last), _kept_mask(layout, last)
        return LeanLlamaOutput(last_hidden_state=states, cache=inputs.cache, kept_mask=kept, stages=(reports,))

    def run_stock(self, inputs: DecoderInputs, media: MediaTokens, **kwargs: object) -> BaseModelOutputWithPast:
        return super().forward(**inputs._asdict(), **kwargs, return_dict=True)

    def window_obstacle(self, length: int) -> str | None:
        window = getattr(self.config, "sliding_window", None)
        if window and length > window and (self.has_sliding_layers or not hasattr(self.config, "layer_types")):
            return (
                f"This language model attends within a sliding window of {window} tokens, and the sequence has "
                f'{length}. Pruning works only within the window. Shorten it, or use pruning={{"method": "none"}}.'
            )
        return None

    def _refuse_what_cannot_work(self, cache: Cache | None, kwargs: Mapping[str, object]) -> None:
        if cache is not None and self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            raise InputError("Checkpointed layers cannot write a cache. Pass no cache, or turn checkpointing off.")
        if kwargs.get("cu_seq_lens_q") is not None:
            raise InputError("cu_seq_lens_q marks packed samples. Pruning needs one sample per row: pad, do not pack.")
        if kwargs.get("is_causal") is False:
            raise InputError(
                'Pruning scores by causal attention. With is_causal=False, use pruning={"method": "none"}.'
            )

    @capture_outputs
    def _run_layers(self, run: PrunedPass, hidden_states: Tensor, **kwargs: object) -> BaseModelOutputWithPast:
        positions = rotation = None
        is_lean = not (run.is_stock or self._records_layers(kwargs))
        for index, layer in enumerate(self.layers[: self.config.num_hidden_layers]):
            inputs, stage = run.enter(index, hidden_states), run.stage_at(index)
            if inputs.positions is not positions:
                positions = inputs.positions
                rotation = self.rotary_emb(hidden_states, positions.to(hidden_states.device))
            if index == 0 or inputs is not run.by_layer[index - 1]:
                kernels = self._kernels(hidden_states, inputs.mask, cast(Rotation, rotation)) if is_lean else {}
            if stage and stage.settings.scores_with_next_layer and index + 1 < self.config.num_hidden_layers:
                ahead, past_keys = run.ahead(index + 1, hidden_states)
                turned = self.rotary_emb(hidden_states, ahead.positions.to(hidden_states.device))
                next_layer = NextLayer(cast(PruningLayer, self.layers[index + 1]), turned, past_keys)
                stage = replace(stage, past_visible=ahead.past_visible, next_layer=next_layer)
            hidden_states = layer(
                hidden_states,
                attention_mask=inputs.mask,
                position_embeddings=rotation,
                cache=run.cache,
                packing=inputs.layout.packing,
                stage=stage,
                **kernels,
                **kwargs,
            )
            if stage is not None:
                hidden_states, rows = hidden_states
                with record_function(PROFILER_LABEL):
                    run.repack(stage, rows)
            elif index == 0:
                hidden_states = run.cut_padding(hidden_states)
            hidden_states = run.add_deepstack_features(index, hidden_states)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden_states), cache=run.cache)

    def _scatter_outputs(self, run: PrunedPass, packed: BaseModelOutputWithPast) -> LeanLlamaOutput:
        last = packed.last_hidden_state
        outputs = LeanLlamaOutput(last_hidden_state=run.scatter_to_input(last), cache=packed.cache)
        if packed.hidden_states is not None:
            outputs.hidden_states = tuple(
                None if states is None else run.scatter_to_input(states, layer)
                for layer, states in enumerate(packed.hidden_states)
            )
        if packed.attentions is not None:
            linear = linear_layers(self.config)
            layers = (layer for layer in range(self.config.num_hidden_layers) if layer not in linear)
            outputs.attentions = tuple(map(run.scatter_attention, packed.attentions, layers))
        if run.layout.rows is not None:
            outputs.kept_mask = _kept_mask(run.layout, last)
            outputs.stages, *audio = (tuple(group.reports) for group in run.layout.rows.groups)
            outputs.audio_stages = audio[0] if audio else None
        return outputs


def _kept_mask(layout: Layout, last: Tensor) -> Tensor:
    return layout.scatter_to_input(last.new_ones(last.shape[:2], dtype=torch.bool))


def linear_layers(config: PreTrainedConfig) -> list[int]:
    """The language model's layers that have linear attention, and so a recurrent state in place of keys and values."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return [layer for layer, kind in enumerate(kinds) if kind == "linear_attention"]


def embed(embeddings: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    tokens = ids_or_embeds(input_ids, inputs_embeds)
    return embeddings(tokens) if inputs_embeds is None else tokens


def ids_or_embeds(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if len(given := [one for one in (input_ids, inputs_embeds) if one is not None]) != 1:
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    return given[0]
