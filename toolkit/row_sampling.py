"""Each row's own penalties, schema and sampling, inside one greedy `generate`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from .completions import Completion
from .request_options import RequestOptions
from .structured_output import SchemaMatcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LEAST_TEMPERATURE = 1e-5  # dividing by less could overflow


class RowSampling(LogitsProcessor):
    """A row that samples gets Gumbel noise from its own generator, so that the largest score is a fair draw.

    Args:
        tokenizer: Makes llguidance's tokenizer, if a row has a schema.
    """

    def __init__(
        self, completions: Sequence[Completion], prompt_length: int, tokenizer: Callable[[], "LLTokenizer"]
    ) -> None:
        self.completions, self.prompt_length = completions, prompt_length
        self.generators = [torch.Generator().manual_seed(one.seed % 2**64) for one in completions]
        self.matchers = {
            row: SchemaMatcher(one.options.schema, tokenizer())
            for row, one in enumerate(completions)
            if one.options.schema is not None
        }

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answers = input_ids[:, self.prompt_length :]
        return torch.stack([self._row(row, answers[row], own) for row, own in enumerate(scores)])

    def _row(self, row: int, answer: Tensor, scores: Tensor) -> Tensor:
        completion, options = self.completions[row], self.completions[row].options
        if completion.is_done:
            return scores
        if options.presence_penalty or options.frequency_penalty:
            counts = answer.bincount(minlength=len(scores))
            scores = scores - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        if matcher := self.matchers.get(row):
            if len(answer):
                matcher.accept(int(answer[-1]))
            scores = matcher.masked(scores)
            if matcher.fault:
                completion.error = matcher.fault
                completion.finish("stop")
        return _with_noise(scores, options, self.generators[row]) if options.temperature else scores


def _with_noise(scores: Tensor, options: RequestOptions, generator: torch.Generator) -> Tensor:
    """The noise comes from the CPU, so that a seed draws alike on every device."""
    scores = scores[None] / max(options.temperature, LEAST_TEMPERATURE)
    if options.top_k:
        scores = TopKLogitsWarper(int(options.top_k))(None, scores)
    if options.top_p < 1:
        scores = TopPLogitsWarper(options.top_p)(None, scores)
    waits = torch.empty(scores.shape[1], dtype=torch.float64).exponential_(generator=generator)
    return scores[0] - waits.log().to(scores.dtype).to(scores.device)
