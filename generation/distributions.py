"""The operators, on log-probabilities of shape (sequences, vocabulary).

A probability of zero is -inf and stays so, except in a divisor, which is kept finite.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..utils.checks import require_share
from .defaults import OVERLAP_FACTOR
from .expansion import Operation

LEAST_DIVISOR = -1000.0  # below any log-probability that a model means, yet float32 resolves 1e-4 beside it
LAST_RESORT = -1e5


@dataclass(frozen=True)
class Merger:
    """Merges the variants' next-token distributions.

    `~` is classifier-free guidance (Sanchez et al., "Stay on topic with Classifier-Free Guidance", arXiv 2306.17806).
    The cut-off is that of Li et al., "Contrastive Decoding", arXiv 2210.15097. Leng et al. use both on images in
    "Mitigating Object Hallucinations in Large Vision-Language Models through Visual Contrastive Decoding",
    arXiv 2311.16922.

    Args:
        overlap_factor: How much of what two operands agree on `|` takes away.
        plausibility: `~` and `/` keep only tokens with this share of their left operand's largest probability.
    """

    operations: Sequence[Operation]
    overlap_factor: float = OVERLAP_FACTOR
    plausibility: float | None = None

    def __post_init__(self) -> None:
        require_share("overlap_factor", self.overlap_factor)
        if self.plausibility is not None:
            require_share("plausibility", self.plausibility)

    def __call__(self, logits: Tensor) -> Tensor:
        """From logits (variants, sequences, vocabulary) to log-probabilities (sequences, vocabulary)."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        first = logits[0].to(dtype).log_softmax(-1)
        slots = {0: first}

        def take(slot: int) -> Tensor:
            """Few operands live at once: on a CPU, fresh memory for all costs as much as the arithmetic."""
            return slots.pop(slot) if slot in slots else logits[slot].to(dtype).log_softmax(-1)

        for operation in self.operations:
            slots[operation.target] = self._apply(operation, take(operation.target), take(operation.source))
        # Should a ban take every token that has any mass, variant 0 ranks the others.
        return slots[0].maximum(first + LAST_RESORT)

    def _apply(self, operation: Operation, a: Tensor, b: Tensor) -> Tensor:
        of_a, of_b = (1.0, 1.0, *operation.weights)[-2:]
        if operation.symbol == "|":
            return _either(a, b, of_a, of_b, self.overlap_factor).log_softmax(-1)
        if operation.symbol == "&":
            scores = _power(a, of_a) + _power(b, of_b)
        elif operation.symbol == "^":
            scores = (b - b.amax(-1, keepdim=True)).expm1_().neg_().log_().add_(a)
        else:
            scores = self._divided(a, b, 1 + of_b if operation.symbol == "~" else of_a, of_b)
        merged = scores.log_softmax(-1)
        return torch.where(merged[..., :1].isnan(), a, merged)  # without any mass, the whole row is NaN

    def _divided(self, a: Tensor, b: Tensor, of_a: float, of_b: float) -> Tensor:
        scores = _power(a, of_a).sub(b.clamp(min=LEAST_DIVISOR), alpha=of_b)
        if self.plausibility:
            scores.masked_fill_(a < a.amax(-1, keepdim=True) + math.log(self.plausibility), -math.inf)
        return scores


def _power(a: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return torch.zeros_like(a)
    return a if exponent == 1 else a * exponent


def _either(a: Tensor, b: Tensor, of_a: float, of_b: float, overlap_factor: float) -> Tensor:
    """The overlap counts as much as the lighter operand, so that a weight of 0 leaves the other one as it is."""
    if not of_a or not of_b:
        return a if of_a else b
    mixture = torch.logaddexp(a, b if of_a == of_b else b + math.log(of_b / of_a))
    overlap = (a + b).log_softmax(-1).sub_(mixture).exp_().nan_to_num_(0)  # as a share of the mixture
    return overlap.mul_(-overlap_factor * min(1, of_b / of_a)).clamp_(min=-1).log1p_().add_(mixture)
