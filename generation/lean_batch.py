"""Running rows with or without images through one of our models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.common.own_processor import input_device
from ..models.pruning.settings import PruningSettings
from .image_encoder import joined
from .prefixes import plan_passes
from .text_batch import left_padded, positions_of
from .variant_rows import Row


class LeanBatch:
    """Rows with the same settings, each continued by several sequences.

    The prompts are read in passes, like the turns of a chat. Rows that are equal so far share a row of the cache.
    """

    def __init__(self, model: Any, rows: Sequence[Row], pad: int, use_cache: bool, settings: PruningSettings) -> None:
        self.model, self.rows, self.pad, self.use_cache, self.settings = model, rows, pad, use_cache, settings
        self.extras = {name for row in rows for name in row.extras}
        self.cache: Any = None
        self.mask = torch.zeros(1, 0, dtype=torch.long, device=input_device(model))  # of what the cache holds
        self.answers = self.mask  # (sequences, steps), without a cache

    def start(self, sequences: int) -> Tensor:
        """The first logits, (rows, sequences, vocabulary)."""
        if self.use_cache:
            logits = self._read_in_passes()
            self._select([index for index in range(len(self.rows)) for _ in range(sequences)])
        else:
            logits, self.answers = self._read(self._inputs(self.rows)), self.mask.new_zeros(sequences, 0)
        return logits[:, None].expand(-1, sequences, -1)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after each sequence's token, (rows, sequences, vocabulary)."""
        if self.use_cache:
            column = tokens.repeat(len(self.rows))[:, None]
            inputs = {"input_ids": column, "attention_mask": torch.ones_like(column)}
        else:
            self.answers = torch.cat([self.answers, tokens[:, None]], 1)
            inputs = self._inputs([row.followed_by(answer) for row in self.rows for answer in self.answers.tolist()])
        return self._read(inputs).unflatten(0, (len(self.rows), -1))

    def _read_in_passes(self) -> Tensor:
        places, starts = [0] * len(self.rows), [0] * len(self.rows)  # each row's place in the cache, and its progress
        for ends in plan_passes(self.rows, self.model.config.text_config.num_hidden_layers):
            heads = [(place, row.cut_at(end)) for place, row, end in zip(places, self.rows, ends, strict=True)]
            distinct = dict(zip(heads, starts, strict=True))
            self._select([place for place, _ in distinct])
            logits = self._read(self._inputs([head for _, head in distinct], list(distinct.values())))
            places, starts = [list(distinct).index(head) for head in heads], ends
        return logits

    def _select(self, places: list[int]) -> None:
        if places != list(range(len(self.mask))):
            self.mask = self.mask[places]
            if self.cache is not None:
                self.cache.reorder_cache(torch.tensor(places, device=self.mask.device))

    def _inputs(self, rows: Sequence[Row], starts: Sequence[int] | None = None) -> dict[str, Any]:
        """The rows from their `starts` on."""
        pairs = list(zip(rows, starts or [0] * len(rows), strict=True))

        def batched(values: Any, filler: int = 0) -> Tensor:
            return left_padded([values(row)[start:] for row, start in pairs], filler, input_device(self.model))

        images = [row.encoded for row, start in pairs if row.pictures and start <= row.span[0]]
        return {
            "input_ids": batched(lambda row: row.ids, self.pad),
            "attention_mask": batched(lambda row: [1] * len(row.ids)),
            "prompt_mask": batched(lambda row: [column < row.prompt_length for column in range(len(row.ids))]).bool(),
            **{name: batched(lambda row, name=name: row.extra(name)) for name in self.extras},
            **({"mm_encoder_outputs": {"image": joined(images)}} if images else {}),
        }

    def _read(self, inputs: dict[str, Any]) -> Tensor:
        mask = new = inputs["attention_mask"]
        if self.use_cache:
            mask = self.mask = torch.cat([self.mask, new], 1)
        inputs |= {"attention_mask": mask, "position_ids": positions_of(mask)[:, -new.shape[1] :]}
        outputs = self.model(
            **inputs, cache=self.cache, use_cache=self.use_cache, pruning=self.settings, logits_to_keep=1
        )
        self.cache = outputs.get("cache") if self.use_cache else None
        return outputs.logits[:, -1]
