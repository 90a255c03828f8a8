"""All variants as one source of logits, run in as few batches as the model allows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .lean_batch import LeanBatch
from .model_facts import is_lean
from .prefixes import is_worth_sharing, shared_length
from .text_batch import TextBatch, has_plain_cache, read_prefix, takes_padding
from .variant_rows import Row


class VariantReader:
    """Rows part into batches by their pruning settings or, where padding would change a result, by their length."""

    def __init__(self, model: Any, rows: Sequence[Row], sequences: int, pad: int, use_cache: bool) -> None:
        self.model, self.sequences, self.pad, self.use_cache = model, sequences, pad, use_cache
        groups: defaultdict[Any, list[Row]] = defaultdict(list)
        key = self._batch_key(rows)
        for row in dict.fromkeys(rows):
            groups[key(row)].append(row)
        self.groups = dict(groups)
        self.distinct = [row for group in groups.values() for row in group]
        self.order = [self.distinct.index(row) for row in rows]
        self.batches: Sequence[LeanBatch | TextBatch] = ()

    def _batch_key(self, rows: Sequence[Row]) -> Callable[[Row], Hashable]:
        if is_lean(self.model):
            for_text = next((row.settings for row in rows if row.settings), self.model.config.pruning_settings())
            return lambda row: row.settings or for_text
        padded = takes_padding(self.model)
        return lambda row: 0 if padded else len(row.ids)

    def start(self) -> Tensor:
        self.batches = self._lean_batches() if is_lean(self.model) else self._text_batches()
        return self._by_variant([batch.start(self.sequences) for batch in self.batches])

    def step(self, tokens: Tensor) -> Tensor:
        return self._by_variant([batch.step(tokens) for batch in self.batches])

    def _lean_batches(self) -> list[LeanBatch]:
        return [LeanBatch(self.model, rows, self.pad, self.use_cache, key) for key, rows in self.groups.items()]

    def _text_batches(self) -> list[TextBatch]:
        length, prefix = shared_length(self.distinct), None
        if self.use_cache and is_worth_sharing(length, len(self.distinct)) and has_plain_cache(self.model):
            prefix = read_prefix(self.model, self.distinct[0].ids[:length])
        return [
            TextBatch(self.model, [row.ids for row in rows], self.pad, self.use_cache, prefix)
            for rows in self.groups.values()
        ]

    def _by_variant(self, parts: list[Tensor]) -> Tensor:
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        return logits if self.order == list(range(len(logits))) else logits[self.order]
