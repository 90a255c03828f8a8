"""A request's own penalties, schema and sampling. They change its scores, of which the largest is then taken."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from leanvlm.utils.checks import InputError

from .options import RequestOptions
from .structured_output import SchemaMatcher

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LEAST_TEMPERATURE = 1e-5  # dividing by less could overflow


class Sampler:
    """Is called once for each token. Sampling adds Gumbel noise from its own generator, so the largest is a fair draw.

    Args:
        tokenizer: Makes llguidance's tokenizer, if there is a schema.
    """

    def __init__(self, options: RequestOptions, seed: int, tokenizer: Callable[[], "LLTokenizer"]) -> None:
        self.options, self.generator = options, torch.Generator().manual_seed(seed % 2**64)
        self.matcher = None if options.schema is None else SchemaMatcher(options.schema, tokenizer())

    def __call__(self, answer: Sequence[int], scores: Tensor) -> Tensor:
        options = self.options
        if options.presence_penalty or options.frequency_penalty:
            counts = torch.tensor(answer, dtype=torch.long, device=scores.device).bincount(minlength=len(scores))
            scores = scores - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        if self.matcher:
            if answer:
                self.matcher.accept(answer[-1])
            scores = self.matcher.masked(scores)
            if self.matcher.fault:
                raise InputError(self.matcher.fault)
        return _with_noise(scores, options, self.generator) if options.temperature else scores


def _with_noise(scores: Tensor, options: RequestOptions, generator: torch.Generator) -> Tensor:
    """The noise comes from the CPU, so that a seed draws alike on every device."""
    scores = scores[None] / max(options.temperature, LEAST_TEMPERATURE)
    if options.top_k:
        scores = TopKLogitsWarper(int(options.top_k))(None, scores)
    if options.top_p < 1:
        scores = TopPLogitsWarper(options.top_p)(None, scores)
    waits = torch.empty(scores.shape[1], dtype=torch.float64).exponential_(generator=generator)
    return scores[0] - waits.log().to(scores.dtype).to(scores.device)
