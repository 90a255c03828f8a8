"""All variants as one source of logits, run in as few batches as the model allows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.batching import input_device
from ..models.common.modeling_pruned import PrunedHead
from ..models.pruning.settings import PruningSettings
from ..models.vision.image_output import LeanImageOutput
from .expansion import Item
from .model_facts import CausalLM, is_lean
from .text_batch import TextBatch, has_plain_cache, left_padded, positions_of, read_prefix, takes_padding
from .variant_rows import TokenizedVariant, is_worth_sharing, plan_passes, shared_length


class LeanBatch:
    """Rows with the same settings, each continued by several sequences.

    Prefill runs in several passes, like the turns of a chat. Rows that are equal so far share a row of the KV cache.
    """

    def __init__(
        self, model: PrunedHead, rows: Sequence[TokenizedVariant], pad: int, use_cache: bool, settings: PruningSettings
    ) -> None:
        self.model, self.rows, self.pad, self.use_cache, self.settings = model, rows, pad, use_cache, settings
        self.extras = {name for row in rows for name in row.extras}
        self.cache: Any = None
        self.mask = torch.zeros(1, 0, dtype=torch.long, device=input_device(model))  # of what the cache holds
        self.answers = self.mask  # (sequences, steps), without a cache

    def start(self, sequences: int) -> Tensor:
        """The first logits, (rows, sequences, vocabulary)."""
        if self.use_cache:
            logits = self._prefill()
            self._select([index for index in range(len(self.rows)) for _ in range(sequences)])
        else:
            logits, self.answers = self._forward(self._inputs(self.rows)), self.mask.new_zeros(sequences, 0)
        return logits[:, None].expand(-1, sequences, -1)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after each sequence's token, (rows, sequences, vocabulary)."""
        if self.use_cache:
            column = tokens.repeat(len(self.rows))[:, None]
            inputs: dict[str, object] = {"input_ids": column, "attention_mask": torch.ones_like(column)}
        else:
            self.answers = torch.cat([self.answers, tokens[:, None]], 1)
            inputs = self._inputs([row.followed_by(answer) for row in self.rows for answer in self.answers.tolist()])
        return self._forward(inputs).unflatten(0, (len(self.rows), -1))

    def _prefill(self) -> Tensor:
        indices, starts = [0] * len(self.rows), [0] * len(self.rows)  # each row's cache index and cached length
        for ends in plan_passes(self.rows, self.model.config.text_config.num_hidden_layers):
            heads = [(index, row.cut_at(end)) for index, row, end in zip(indices, self.rows, ends, strict=True)]
            distinct = dict(zip(heads, starts, strict=True))
            self._select([index for index, _ in distinct])
            logits = self._forward(self._inputs([head for _, head in distinct], list(distinct.values())))
            indices, starts = [list(distinct).index(head) for head in heads], ends
        return logits

    def _select(self, indices: list[int]) -> None:
        if indices != list(range(len(self.mask))):
            self.mask = self.mask[indices]
            if self.cache is not None:
                self.cache.reorder_cache(torch.tensor(indices, device=self.mask.device))

    def _inputs(self, rows: Sequence[TokenizedVariant], starts: Sequence[int] | None = None) -> dict[str, object]:
        """The model's inputs for the tokens of each row from its start on."""
        pairs = list(zip(rows, starts or [0] * len(rows), strict=True))

        def batched(values: Callable[[TokenizedVariant], Sequence[int]], filler: int = 0) -> Tensor:
            return left_padded([values(row)[start:] for row, start in pairs], filler, input_device(self.model))

        images = [row.encoded for row, start in pairs if row.encoded is not None and start <= row.span[0]]
        return {
            "input_ids": batched(lambda row: row.ids, self.pad),
            "attention_mask": batched(lambda row: [1] * len(row.ids)),
            "prompt_mask": batched(lambda row: [column < row.prompt_length for column in range(len(row.ids))]).bool(),
            **{name: batched(partial(TokenizedVariant.extra, name=name)) for name in self.extras},
            **({"mm_encoder_outputs": {"image": LeanImageOutput.concatenate(images)}} if images else {}),
        }

    def _forward(self, inputs: dict[str, Any]) -> Tensor:
        mask = new = inputs["attention_mask"]
        if self.use_cache:
            mask = self.mask = torch.cat([self.mask, new], 1)
        inputs |= {"attention_mask": mask, "position_ids": positions_of(mask)[:, -new.shape[1] :]}
        outputs = self.model(
            **inputs, cache=self.cache, use_cache=self.use_cache, pruning=self.settings, logits_to_keep=1
        )
        self.cache = outputs.get("cache") if self.use_cache else None
        return outputs.logits[:, -1]


@dataclass
class VariantReader:
    """Groups rows into batches by their pruning settings or, where padding would change the logits, by length."""

    model: CausalLM
    rows: Sequence[TokenizedVariant]
    sequences: int
    pad: int
    use_cache: bool

    def start(self) -> Tensor:
        self.batches: Sequence[LeanBatch | TextBatch]
        if is_lean(model := self.model):
            for_text = next((row.settings for row in self.rows if row.settings), model.config.pruning_settings())
            groups = self._group(lambda row: row.settings or for_text).items()
            self.batches = [LeanBatch(model, rows, self.pad, self.use_cache, settings) for settings, rows in groups]
        else:
            self.batches = self._text_batches()
        return self._by_variant([batch.start(self.sequences) for batch in self.batches])

    def step(self, tokens: Tensor) -> Tensor:
        return self._by_variant([batch.step(tokens) for batch in self.batches])

    def _group(self, key: Callable[[TokenizedVariant], Item]) -> dict[Item, list[TokenizedVariant]]:
        """The distinct rows by `key`. Sets `order`, each variant's index among the batches' rows."""
        groups = defaultdict(list)
        for row in dict.fromkeys(self.rows):
            groups[key(row)].append(row)
        self.distinct = [row for group in groups.values() for row in group]
        self.order = [self.distinct.index(row) for row in self.rows]
        return groups

    def _text_batches(self) -> list[TextBatch]:
        padded = takes_padding(self.model)
        groups = self._group(lambda row: 0 if padded else len(row.ids)).values()
        length, prefix = shared_length(self.distinct), None
        if self.use_cache and is_worth_sharing(length, len(self.distinct)) and has_plain_cache(self.model):
            prefix = read_prefix(self.model, self.distinct[0].ids[:length])
        return [TextBatch(self.model, [row.ids for row in rows], self.pad, self.use_cache, prefix) for rows in groups]

    def _by_variant(self, parts: list[Tensor]) -> Tensor:
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        return logits if self.order == list(range(len(logits))) else logits[self.order]
