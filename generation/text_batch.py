"""Running rows of text through any causal model of transformers."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..models.common.own_processor import input_device

READ_IN_ONE_PASS = ("cpmant", "prophetnet", "xlm")  # their caches look plain, but take only single tokens later


def left_padded(rows: Sequence[Sequence[int]], filler: int, device: torch.device | None) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side="left").to(device)


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def new_cache(model: Any) -> DynamicCache | None:
    """None for a model that makes its own."""
    config = model.config.get_text_config(decoder=True)
    return DynamicCache(config=config) if model._supports_default_dynamic_cache() else None


def takes_padding(model: Any) -> bool:
    """Whether a left-padded row gives what it gives alone: the model is told the positions, or it has none."""
    parameters, cache = signature(model.forward).parameters, new_cache(model)
    is_recurrent = cache is not None and bool(cache.layers) and all(cache.is_linear)
    return "attention_mask" in parameters and ("position_ids" in parameters or is_recurrent)


def has_plain_cache(model: Any) -> bool:
    """Whether the cache holds only each token's keys and values, and these do not depend on the input's length."""
    cache, rotation = new_cache(model), getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if (
        cache is None
        or "cache" not in signature(model.forward).parameters
        or model.config.model_type in READ_IN_ONE_PASS
    ):
        return False
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return is_plain and rotation.get("rope_type") not in ("dynamic", "longrope")


class TextBatch:
    """Left-padded rows, each continued by several sequences.

    Args:
        prefix: The cache of one row that holds the first tokens of them all.
    """

    def __init__(
        self, model: Any, rows: Sequence[Sequence[int]], pad: int, use_cache: bool, prefix: DynamicCache | None = None
    ) -> None:
        self.model, self.use_cache, self.rows = model, use_cache, len(rows)
        self.ids = left_padded(rows, pad, input_device(model))
        self.mask = left_padded([[1] * len(row) for row in rows], 0, input_device(model))
        self.is_padded = len(set(map(len, rows))) > 1
        self.parameters = signature(model.forward).parameters
        self.cache = new_cache(model) if use_cache else None
        self.unread = self.ids.shape[1]
        if prefix is not None:
            self._adopt(prefix)

    def _adopt(self, prefix: DynamicCache) -> None:
        """Shift the prefix by each row's padding. What that pushes out is read again, and the batch has no gaps."""
        length, padding = prefix.get_seq_length(), (1 - self.mask).sum(1, keepdim=True)
        sources = (torch.arange(length, device=padding.device) - padding).clamp(min=0)  # (rows, length)
        self.cache = DynamicCache(config=self.model.config.get_text_config(decoder=True))
        for index, layer in enumerate(prefix.layers):
            if layer.is_initialized:
                states = (part[0][:, sources.to(part.device)].transpose(0, 1) for part in (layer.keys, layer.values))
                self.cache.update(*states, index)
        self.unread -= length

    def start(self, sequences: int) -> Tensor:
        """The first logits, (rows, sequences, vocabulary)."""
        if sequences == 1 or (self.use_cache and not has_plain_cache(self.model)):
            self._repeat(sequences)
            return self.read().unflatten(0, (self.rows, sequences))
        logits = self.read()
        if self.cache is not None:
            self.cache.batch_repeat_interleave(sequences)
        self._repeat(sequences)
        return logits[:, None].expand(-1, sequences, -1)

    def _repeat(self, times: int) -> None:
        self.ids, self.mask = self.ids.repeat_interleave(times, 0), self.mask.repeat_interleave(times, 0)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after each sequence's token, (rows, sequences, vocabulary)."""
        column = tokens.repeat(self.rows)[:, None]
        self.ids, self.mask = torch.cat([self.ids, column], 1), torch.cat([self.mask, torch.ones_like(column)], 1)
        self.unread += 1
        return self.read().unflatten(0, (self.rows, -1))

    def read(self) -> Tensor:
        optional = {"position_ids": positions_of(self.mask), "logits_to_keep": 1}
        is_first = self.unread == self.ids.shape[1]
        inputs = self.model.prepare_inputs_for_generation(
            self.ids,
            next_sequence_length=None if is_first else self.unread,
            cache=self.cache,
            attention_mask=self.mask if self.is_padded else None,
            is_first_iteration=is_first,
            use_cache=self.use_cache,
            **{name: value for name, value in optional.items() if name in self.parameters},
        )
        outputs = self.model(**inputs, return_dict=True)
        if self.use_cache:
            self.cache = outputs.get("cache", self.cache if "cache" in self.parameters else None)
        if self.cache is not None:
            self.unread = 0
        return outputs.logits[:, -1]


def read_prefix(model: Any, ids: Sequence[int]) -> DynamicCache:
    """Every token's keys and values, also in layers with a sliding window."""
    batch = TextBatch(model, [ids], pad=0, use_cache=True)
    batch.cache = cache = DynamicCache()
    batch.read()
    return cache
