"""A request's own penalties, schema and sampling. They change its scores, of which the largest is then taken."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from leanvlm.utils.checks import InputError

from .completions import Completion
from .options import RequestOptions
from .structured_output import SchemaMatcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LEAST_TEMPERATURE = 1e-5  # dividing by less could overflow


class Sampler:
    """Is called once for each token. Sampling adds Gumbel noise from its own generator, so the largest is a fair draw.

    Args:
        tokenizer: Makes llguidance's tokenizer, if there is a schema.
        ends: The tokens that end a reply.
    """

    def __init__(self, completion: Completion, tokenizer: Callable[[], "LLTokenizer"], ends: Sequence[int]) -> None:
        self.options, self.thought, self.ends = completion.options, completion.thought, [*ends]
        self.note_allowed = completion.note_allowed
        self.generator = torch.Generator().manual_seed(completion.seed % 2**64)
        self.schema, self.tokenizer = self.options.answer_schema, tokenizer
        self.matcher: SchemaMatcher | None = None

    def __call__(self, reply: Sequence[int], scores: Tensor) -> Tensor:
        options = self.options
        if options.logit_bias:
            ids = torch.tensor([*options.logit_bias], device=scores.device)
            scores = scores.index_add(0, ids, scores.new_tensor([*options.logit_bias.values()]))
        if options.presence_penalty or options.frequency_penalty:
            counts = torch.tensor(reply, dtype=torch.long, device=scores.device).bincount(minlength=len(scores))
            scores = scores - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        if self.schema is not None:
            self.note_allowed(scores := self._by_schema(reply, scores))
        if len(reply) < options.min_tokens:
            going_on = self._without_ends(scores)
            scores = going_on if self.schema is None or going_on.isfinite().any() else scores
        return _with_noise(scores, options, self.generator) if options.temperature else scores

    def _without_ends(self, scores: Tensor) -> Tensor:
        return scores.index_fill(0, torch.tensor(self.ends, dtype=torch.long, device=scores.device), -torch.inf)

    def _by_schema(self, reply: Sequence[int], scores: Tensor) -> Tensor:
        """A thought is free, but an answer has to follow it."""
        if (start := self.thought.answer_start(reply) if self.thought else 0) is None:
            return self._without_ends(scores)
        if self.matcher is None or len(reply) == start:
            self.matcher = SchemaMatcher(self.schema, self.tokenizer(), after_thought=start > 0)
        else:
            self.matcher.accept(reply[-1])
        allowed = self.matcher.masked(scores)
        if self.matcher.fault:
            raise InputError(self.matcher.fault)
        if self.thought and not reply:
            allowed[self.thought.start] = scores[self.thought.start]
        return allowed


def _with_noise(scores: Tensor, options: RequestOptions, generator: torch.Generator) -> Tensor:
    """The noise comes from the CPU, so that a seed draws alike on every device."""
    scores = scores[None] / max(options.temperature, LEAST_TEMPERATURE)
    if options.top_k:
        scores = TopKLogitsWarper(int(options.top_k))(None, scores)
    if options.top_p < 1:
        scores = TopPLogitsWarper(options.top_p)(None, scores)
    if options.min_p:
        scores = MinPLogitsWarper(options.min_p)(None, scores)
    waits = torch.empty(scores.shape[1], dtype=torch.float64).exponential_(generator=generator)
    return scores[0] - waits.log().to(scores.dtype).to(scores.device)
