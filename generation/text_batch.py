"""Running rows of text through any causal model of transformers."""

from collections.abc import Sequence
from inspect import signature

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..models.batching import input_device
from .model_facts import CausalLM

READ_IN_ONE_PASS = ("cpmant", "prophetnet", "xlm")  # these accept only one token at a time after prefill
IdRows = Sequence[Sequence[int]]


def left_padded(rows: IdRows, filler: int, device: torch.device | None) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side="left").to(device)


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def new_cache(model: CausalLM) -> DynamicCache | None:
    """An empty KV cache, or None for a model that creates its own."""
    config = model.config.get_text_config(decoder=True)
    return DynamicCache(config=config) if model._supports_default_dynamic_cache() else None


def takes_padding(model: CausalLM) -> bool:
    """Whether left padding leaves a row's logits unchanged: the model takes `position_ids`, or is recurrent."""
    parameters, cache = signature(model.forward).parameters, new_cache(model)
    is_recurrent = cache is not None and bool(cache.layers) and all(cache.is_linear)
    return "attention_mask" in parameters and ("position_ids" in parameters or is_recurrent)


def has_plain_cache(model: CausalLM) -> bool:
    """Whether the cache holds only each token's keys and values, and these do not depend on the input's length."""
    cache, rope = new_cache(model), getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    takes_cache = "cache" in signature(model.forward).parameters
    if cache is None or not takes_cache or model.config.model_type in READ_IN_ONE_PASS:
        return False
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return is_plain and rope.get("rope_type") not in ("dynamic", "longrope")


class TextBatch:
    """Left-padded rows, each continued by several sequences. `prefix` is the KV cache of their common prefix."""

    def __init__(
        self, model: CausalLM, rows: IdRows, pad: int, use_cache: bool, prefix: DynamicCache | None = None
    ) -> None:
        self.model, self.use_cache, self.rows = model, use_cache, len(rows)
        self.ids = left_padded(rows, pad, input_device(model))
        self.mask = left_padded([[1] * len(row) for row in rows], 0, input_device(model))
        self.is_padded = len(set(map(len, rows))) > 1
        self.parameters = signature(model.forward).parameters
        self.cache = new_cache(model) if use_cache else None
        self.uncached = self.ids.shape[1]
        if prefix is not None:
            self._load_prefix(prefix)

    def _load_prefix(self, prefix: DynamicCache) -> None:
        """Shift the prefix by each row's padding. Tokens that this pushes out are prefilled again."""
        length, padding = prefix.get_seq_length(), (1 - self.mask).sum(1, keepdim=True)
        sources = (torch.arange(length, device=padding.device) - padding).clamp(min=0)  # (rows, length)
        self.cache = DynamicCache(config=self.model.config.get_text_config(decoder=True))
        for index, layer in enumerate(prefix.layers):
            if isinstance(layer, DynamicLayer) and layer.keys is not None and layer.values is not None:
                keys, values = (kv[0][:, sources.to(kv.device)].transpose(0, 1) for kv in (layer.keys, layer.values))
                self.cache.update(keys, values, index)
        self.uncached -= length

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
        self.uncached += 1
        return self.read().unflatten(0, (self.rows, -1))

    def read(self) -> Tensor:
        optional = {"position_ids": positions_of(self.mask), "logits_to_keep": 1}
        is_first = self.uncached == self.ids.shape[1]
        inputs = self.model.prepare_inputs_for_generation(
            self.ids,
            next_sequence_length=None if is_first else self.uncached,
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
            self.uncached = 0
        return outputs.logits[:, -1]


def read_prefix(model: CausalLM, ids: Sequence[int]) -> DynamicCache:
    """Prefill `ids`, keeping every token's keys and values even in sliding-window layers."""
    batch = TextBatch(model, [ids], pad=0, use_cache=True)
    batch.cache = cache = DynamicCache()
    batch.read()
    return cache
