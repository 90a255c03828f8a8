"""A request inside the engine, from its arrival to its last token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import BatchFeature, RepetitionPenaltyLogitsProcessor

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.graphs import Graphs
from leanvlm.models.lru_cache import LRUCache
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.pruning.settings import PruningSettings

from ..storage.files import Json
from .completions import Completion
from .decoders import Decoder
from .drafts import continuation
from .replies import Reply
from .sampling import Sampler
from .unread_text import TextGuard


class Prepared(NamedTuple):
    """What a request gains when its turn comes."""

    model: PrunedHead
    decoder: Decoder
    graphs: Graphs
    inputs: BatchFeature  # of one row, with its media encoded
    ends: tuple[int, ...]
    pad_token_id: int
    new_sampler: Callable[[], Sampler]
    draft_ids: Sequence[int] | None
    guard: TextGuard | None
    store: LRUCache  # keeps the keys and values of earlier prompts


@dataclass(eq=False)
class EngineRequest:
    """Until it is prepared, it holds only its files, and afterwards only their features.

    Args:
        options: Those of `generate`.
        batch_size: The most requests that may run together with it. A fault halves that.
        read_ahead: Called while it is among the next to start.
        lacked_memory: Whether that fault was a lack of memory.
        has_left: Whether the scheduler is done with it.
        others: One for each further answer that it asks for.
    """

    completion: Completion
    settings: PruningSettings
    options: Json
    batch_size: int
    report: RowReport
    prepare: Callable[["EngineRequest"], Prepared] | Prepared
    read_ahead: Callable[[], None]
    cache_bytes: int = 0
    lacked_memory: bool = False
    has_left: bool = False
    others: Sequence["EngineRequest"] = ()

    @property
    def is_over(self) -> bool:
        return all(one.has_left for one in (self, *self.others))

    @property
    def fault(self) -> Exception | None:
        return next(filter(None, (one.completion.fault for one in (self, *self.others))), None)

    @property
    def prepared(self) -> Prepared:
        if not isinstance(self.prepare, Prepared):
            self.prepare, self.read_ahead = self.prepare(self), lambda: None  # both held the pixels
        return self.prepare

    @property
    def reply(self) -> Reply:
        own = self.completion
        return Reply(
            text=own.text,
            finish_reason=own.finish_reason or "stop",
            stop_reason=own.stop_reason,
            prompt_tokens=own.prompt_tokens,
            token_ids=own.token_ids,
            report=self.report,
            cache_bytes=self.cache_bytes,
            reasoning=own.reasoning,
            answer_ids=own.answer_ids,
            tool_calls=own.tool_calls,
            logprobs=own.logprobs,
            confidence=own.confidence,
            others=[one.reply for one in self.others],
        )

    def draft(self) -> list[int]:
        """The tokens that will probably follow its last."""
        ids, answer = self.prepared.draft_ids, self.completion.token_ids
        return [] if ids is None else continuation(answer, ids)[: (self.completion.limit or 0) - len(answer) - 1]

    def extend(self, scores: Tensor, best: Sequence[int], draft: Sequence[int]) -> int:
        """Choose tokens for as long as they are the draft's, and say how many. So a draft changes no choice.

        Args:
            scores: (1 + drafted tokens, vocabulary), after its last token and after each of the draft's.
            best: The largest of each.
        """
        guard = self.prepared.guard
        for count, token in enumerate(best, 1):
            if self.completion.on_scores:
                self.completion.on_scores(scores[count - 1])
            self.completion.note_scores(scores[count - 1])
            if self._penalty or self._sampler or (guard and token in guard.watched):
                token = int(self._changed(scores[count - 1]).argmax())
            self.completion.extend([token])
            if self.completion.is_done or [token] != draft[count - 1 : count]:
                break
        return count

    def _changed(self, scores: Tensor) -> Tensor:
        answer = self.completion.token_ids
        if self._penalty:
            prompt = self.prepared.inputs["input_ids"].to(scores.device, torch.long)
            scores = self._penalty(torch.hstack([prompt, prompt.new_tensor([answer])]), scores[None])[0]
        if guard := self.prepared.guard:
            scores = guard.guarded(answer, scores, int(scores.argmax()))
        return self._sampler(answer, scores) if self._sampler else scores

    @cached_property
    def _penalty(self) -> RepetitionPenaltyLogitsProcessor | None:
        penalty = self.options.get("repetition_penalty", self.prepared.model.generation_config.repetition_penalty)
        return None if penalty in (None, 1) else RepetitionPenaltyLogitsProcessor(penalty)

    @cached_property
    def _sampler(self) -> Sampler | None:
        return self.prepared.new_sampler() if self.completion.options.changes_scores else None
