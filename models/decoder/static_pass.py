"""The bookkeeping of a decoding step on a static cache. Its shapes are fixed, and it reads no tensor on the host."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ...utils.checks import InputError
from .batch_layout import spread
from .pruned_cache import EMPTY, CacheMetadata
from .pruned_pass import DecoderInputs, MediaTokens, PrunedPass, StageInputs
from .static_cache import StaticStage, static_layers


class StaticPass(PrunedPass):
    """Adds text to a static cache that was pruned. The mask may go on beyond the new tokens, to keep its shape."""

    def __init__(self, config: PreTrainedConfig, embeddings: Tensor, inputs: DecoderInputs, media: MediaTokens) -> None:
        self.layers = static_layers(inputs.cache)
        first = self.layers[0].stage
        self.columns = first.length + torch.arange(embeddings.shape[1], device=embeddings.device)
        super().__init__(config, embeddings, inputs, media)
        self.next_position = first.metadata.next_position(self.attention_mask)  # before this step is appended

    def _count_past(self) -> int:
        """Only the device knows it, so `layout` counts from 0, and `columns` has the new tokens' true ones."""
        return 0

    def _check_shapes(self, mask: Tensor | None) -> None:
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == self.batch):
            raise InputError(
                f"Pruning needs a 2-D attention_mask over the cached and the new tokens, with {self.batch} rows; "
                f"got {tuple(mask.shape) if hasattr(mask, 'shape') else type(mask).__name__}."
            )
        if (rows := len(self.layers[0].keys)) != self.batch:
            raise InputError(
                f"The static cache holds {rows} rows, but the input has {self.batch}. Reset it, or for beams or "
                "several sequences on a used cache, use the default DynamicCache."
            )

    def _new_columns_of(self, mask: Tensor) -> Tensor:
        return mask.index_select(1, self.columns)

    def _first_past(self, given: Tensor | None) -> CacheMetadata:
        return self.layers[0].stage.metadata

    def enter(self, layer: int, hidden_states: Tensor) -> StageInputs:
        cached = self.layers[layer]
        self.by_layer.append(self._append(cached.stage, hidden_states) if cached.starts_stage else self.by_layer[-1])
        return self.by_layer[-1]

    def _append(self, stage: StaticStage, hidden_states: Tensor) -> StageInputs:
        keys, new = stage.metadata, self.layout.metadata
        positions, columns = new.positions, self.columns.expand(self.batch, -1)
        if keys.renumbered:
            positions = positions - (self.next_position - keys.next_position(self.attention_mask))
        if self.real is not None:
            columns = columns.masked_fill(~self.real, EMPTY)
        stage.append((columns, positions, columns, new.position_delta))
        visible = keys.visible(self.attention_mask)[:, None] & (keys.columns[:, None] <= self.columns[:, None])
        mask = hidden_states.new_zeros(visible.shape, device=self.device)  # (batch, width, slots)
        mask = mask.masked_fill(~visible, torch.finfo(mask.dtype).min)[:, None]
        return StageInputs(self.layout, positions if self.axes is None else self.axes, mask, keys, None)

    def scatter_attention(self, weights: Tensor, layer: int) -> Tensor:
        """(batch, heads, this call's columns, `max_cache_len`), as from a stock static cache."""
        columns, length = self.by_layer[layer].keys.columns, self.layers[layer].max_cache_len
        return spread(weights.transpose(1, 3), columns, length).transpose(1, 3)
