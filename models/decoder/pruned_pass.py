"""The bookkeeping of one call to a pruned language model: positions, masks and the cache's record, stage by stage."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import Cache, PreTrainedConfig
from transformers.masking_utils import create_causal_mask

from ...utils.checks import InputError
from ..pruning.budget import BEFORE_LAYERS
from ..pruning.rows import TEXT, Rows, find_rows
from ..pruning.settings import PruningSettings, ResolvedPruning
from ..pruning.stages import LayerStates, shorten
from .batch_layout import Layout, is_mrope, mrope_position_ids, position_delta_of, spread, widened
from .pruned_cache import CacheMetadata, adopt, cached_rows, cached_tokens, is_pruned, lean_layer
from .pruning_layer import Stage


class DecoderInputs(NamedTuple):
    """The stock language model's arguments."""

    input_ids: Tensor | None
    attention_mask: Tensor | None
    position_ids: Tensor | None
    cache: Cache | None
    inputs_embeds: Tensor | None
    use_cache: bool | None


class MediaTokens(NamedTuple):
    """The further arguments of `PruningDecoder.forward`, which describes them."""

    visual: Tensor | None
    prompt: Tensor | None
    skipped: Tensor | None
    audio: Tensor | None
    attention_stats: Tensor | None
    mrope_offsets: Tensor | None
    deepstack_features: Tensor | None


class StageInputs(NamedTuple):
    """What the layers of one stage share."""

    layout: Layout
    positions: Tensor  # (batch, width), or (3, batch, width)
    mask: Tensor | BlockMask | None  # in the form that the attention implementation takes
    keys: CacheMetadata  # the cached tokens and the new ones
    past_visible: Tensor | None  # (batch, past)


def position_deltas(rows: Rows, counted: Tensor, is_renumbered: bool, width: int) -> Tensor:
    """Layer 0's `position_delta`, from the count of tokens that each live one stood for."""
    delta = counted - rows.positions
    if is_renumbered:  # a cache that is cropped to the images' end goes on from any of their slots
        among_images = (rows.group_ids != TEXT) | (rows.image_start != rows.columns.values + rows.past)
        delta = delta.where(~among_images, delta.gather(1, rows.columns.divisor - 1))
    return widened(rows.columns.masked(delta, 0), width)


class PrunedPass:
    """Lives for one `forward`. It starts with the input's own layout, which is all that a decoding step needs."""

    def __init__(self, config: PreTrainedConfig, embeddings: Tensor, inputs: DecoderInputs, media: MediaTokens) -> None:
        cache, attention_mask, position_ids = inputs.cache, inputs.attention_mask, inputs.position_ids
        self.config, self.cache, self.media, self.device = config, cache, media, embeddings.device
        self.batch, self.width = embeddings.shape[:2]
        self.past = self._count_past()
        self._check_shapes(attention_mask)
        self.attention_mask = None if attention_mask is None else attention_mask.to(self.device, torch.bool)
        self.real = None if self.attention_mask is None else self._new_columns_of(self.attention_mask)
        self.first_past = self._first_past(position_ids)
        self.axes: Tensor | None = None  # (3, batch, width), if the tokens have positions on three axes
        self.layout = Layout(self._own_metadata(position_ids, media.mrope_offsets))
        self.settings: PruningSettings | None = None
        self.is_stock = False  # whether it has to round as the stock model does
        self.by_layer: list[StageInputs] = []

    def _count_past(self) -> int:
        return cached_tokens(self.cache)

    def _new_columns_of(self, mask: Tensor) -> Tensor:
        return mask[:, self.past :]

    def _check_shapes(self, mask: Tensor | None) -> None:
        expected = (self.batch, self.past + self.width)
        if mask is not None and tuple(getattr(mask, "shape", ())) != expected:
            raise InputError(
                f"Pruning needs a 2-D attention_mask over the cached and the new tokens, of shape {expected}; "
                f"got {tuple(mask.shape) if hasattr(mask, 'shape') else type(mask).__name__}."
            )
        if self.cache is not None and self.past and (rows := cached_rows(self.cache)) != self.batch:
            raise InputError(
                f"The cache holds {rows} rows, but the input has {self.batch}. For beams or several sequences on a "
                "used cache, call cache.batch_repeat_interleave(n) first."
            )

    def _first_past(self, given: Tensor | None) -> CacheMetadata | None:
        if (first := lean_layer(self.cache, 0)) and first.metadata:
            return first.metadata
        if not self.past:
            return None
        # A stock cache has no record. Its positions are its columns, unless the new ones show that padding was skipped.
        positions = torch.arange(self.past, device=self.device).expand(self.batch, -1)
        if self.attention_mask is None:
            return CacheMetadata.unpruned(0, positions, None)
        real, new = self.attention_mask.tensor_split([self.past], dim=1)
        if given is not None and not is_mrope(given):
            start = torch.where(new, given.to(self.device), self.past).amin(1, keepdim=True)
            positions = positions.minimum(start - real.flip(1).cumsum(1).flip(1))
        return CacheMetadata.unpruned(0, positions, real)

    def _own_metadata(self, given: Tensor | None, mrope_offsets: Tensor | None) -> CacheMetadata:
        """With three axes, a slot's position is the furthest reached on any, which is where text goes on from."""
        position_delta = 0 if self.first_past is None else self.first_past.next_position_delta(self.attention_mask)
        positions = self._positions(None if is_mrope(given) else given, position_delta)
        if given is not None and is_mrope(given):
            self.axes = given[-3:].to(self.device).expand(3, self.batch, self.width)
            reached = self.axes.amax(0).cummax(1).values
            if len(given) == 4 and self.width > 1:  # where the count falls, so does this: `find_rows` refuses that
                reached = reached - (given[0].cummax(1).values - given[0]).to(self.device) * self.width
            behind = positions - reached
        elif mrope_offsets is not None:
            self.axes = mrope_position_ids(positions, mrope_offsets)
            behind = position_delta_of(mrope_offsets).to(self.device)
        else:
            return CacheMetadata.unpruned(self.past, positions, self.real, position_delta)
        return CacheMetadata.unpruned(self.past, positions - behind, self.real, position_delta + behind)

    def _positions(self, given: Tensor | None, position_delta: Tensor | int) -> Tensor:
        if given is not None:
            return (given.to(self.device) - position_delta).expand(self.batch, self.width)
        counted = torch.arange(self.width, device=self.device) if self.real is None else self.real.cumsum(1) - 1
        start = 0 if self.first_past is None else self.first_past.next_position(self.attention_mask)
        return (start + counted).expand(self.batch, self.width)

    def start_pruning(self, pruning: ResolvedPruning, embeddings: Tensor) -> Tensor:
        """Plan the rows, and return the embeddings in their layout."""
        media = MediaTokens(*(None if part is None else part.to(self.device) for part in self.media))
        settings, everywhere = pruning.settings, embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
        real, positions = everywhere if self.real is None else self.real, self.layout.metadata.positions
        if self.axes is not None and media.skipped is not None:  # `find_rows` would close their gaps
            positions = positions + (media.skipped & real).cumsum(1)
        rows, states = find_rows(
            pruning,
            self.config.num_hidden_layers,
            embeddings,
            real=real,
            visual=~everywhere if media.visual is None else media.visual,
            prompt=everywhere if media.prompt is None else media.prompt,
            positions=positions,
            past=self.past,
            skipped=media.skipped,
            audio=media.audio,
        )
        if self.cache is not None and not is_pruned(self.cache):
            adopt(self.cache, self.config.num_hidden_layers, self.first_past)
        self.settings = settings
        if rows.has_stage(BEFORE_LAYERS):
            stats = None if media.attention_stats is None else rows.of_live_tokens(media.attention_stats)
            states, rows = shorten(settings, BEFORE_LAYERS, rows, LayerStates(states, attention_stats=stats))
        layout, given = Layout.of_rows(rows, self.width, self.past + self.width, renumbered=False), self.layout.metadata
        counted = (given.positions + given.position_delta).gather(1, rows.columns.values)
        delta = position_deltas(rows, counted, settings.renumber_positions, self.width)
        self.layout = replace(layout, metadata=replace(layout.metadata, position_delta=delta))
        return widened(states, self.width)

    def cut_padding(self, hidden_states: Tensor) -> Tensor:
        """Only layer 0 must be as wide as the input. The later ones need no room for tokens that left before it."""
        rows = self.layout.rows
        if rows is not None and 0 < rows.width < hidden_states.shape[1]:
            self.layout = Layout.of_rows(rows, rows.width, self.past + self.width, renumbered=False)
            return hidden_states[:, : rows.width]
        return hidden_states

    def enter(self, layer: int, hidden_states: Tensor) -> StageInputs:
        """The inputs of the next layer, made anew only where a stage starts. Notes in the cache what it will hold."""
        cached = lean_layer(self.cache, layer)
        starts_stage = layer == 0 or self.by_layer[-1].layout is not self.layout or bool(cached and cached.starts_stage)
        self.by_layer.append(self._stage_inputs(layer, hidden_states) if starts_stage else self.by_layer[-1])
        if cached is not None:
            cached.metadata, cached.starts_stage = self.by_layer[-1].keys, starts_stage
        return self.by_layer[-1]

    def _stage_inputs(self, layer: int, hidden_states: Tensor) -> StageInputs:
        past = cached.metadata if (cached := lean_layer(self.cache, layer)) else None
        keys, visible, past_visible = self.layout.metadata, None, None
        positions = keys.positions
        if past is not None:
            if past.renumbered and self.first_past is not None:
                first, own = (one.next_position(self.attention_mask) for one in (self.first_past, past))
                positions = positions - (first - own)
            keys = past.followed_by(replace(keys, positions=positions))
            if keys.has_empty or self.attention_mask is not None:
                visible = keys.visible(self.attention_mask)
                past_visible = visible[:, : past.columns.shape[1]]
        # No positions are passed on: transformers would take their gaps for the borders of packed samples.
        mask = create_causal_mask(self.config, hidden_states, visible, self.cache, layer_idx=layer)
        if self.axes is not None:
            positions = self.axes.gather(2, (self.layout.metadata.columns - self.past).clamp(min=0).expand(3, -1, -1))
        return StageInputs(self.layout, positions, mask, keys, past_visible)

    def add_deepstack_features(self, layer: int, hidden_states: Tensor) -> Tensor:
        size, features = hidden_states.shape[-1], self.media.deepstack_features
        if features is None or layer * size >= features.shape[-1]:
            return hidden_states
        table = features[..., layer * size : (layer + 1) * size]
        if self.layout.rows is not None:
            table = widened(self.layout.rows.of_live_tokens(table), hidden_states.shape[1])
        return hidden_states + table.to(hidden_states)

    def stage_at(self, layer: int) -> Stage | None:
        rows = self.layout.rows
        if self.settings is None or rows is None or not rows.has_stage(layer):
            return None
        return Stage(self.settings, rows, self.by_layer[layer].past_visible)

    def ahead(self, layer: int, hidden_states: Tensor) -> tuple[StageInputs, Tensor | None]:
        """The inputs that `layer` would get if no token left before it, and the keys that it has cached."""
        cached = lean_layer(self.cache, layer)
        return self._stage_inputs(layer, hidden_states), cached.keys if cached and cached.metadata else None

    def repack(self, stage: Stage, rows: Rows) -> None:
        self.layout = Layout.of_rows(rows, rows.width, self.past + self.width, stage.settings.renumber_positions)

    def scatter_to_input(self, states: Tensor, layer: int | None = None) -> Tensor:
        """Put the input of `layer`, or else the last output, in the input's columns."""
        layout = self.layout if layer is None or layer == len(self.by_layer) else self.by_layer[layer].layout
        return layout.scatter_to_input(states)

    def scatter_attention(self, weights: Tensor, layer: int) -> Tensor:
        """(batch, heads, this call's columns, all columns). A merged token stands in its centre's row and column."""
        inputs = self.by_layer[layer]
        by_key = spread(weights.transpose(1, 3), inputs.keys.columns, self.past + self.width).transpose(1, 3)
        return spread(by_key.transpose(1, 2), inputs.layout.metadata.columns - self.past, self.width).transpose(1, 2)
