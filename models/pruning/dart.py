"""DART: the tokens least like a few pivots stay."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...utils.checks import InputError, is_integer
from ..batching import Ragged, length_mask, send, take
from .schedule import BetweenLayers
from .scoring import BatchStep, BatchView


@dataclass(frozen=True, kw_only=True)
class DART(BetweenLayers):
    """Take the tokens with the largest keys as pivots, and keep those that duplicate them least.

    Wen et al., "Stop Looking for Important Tokens in Multimodal Language Models: Duplication Matters More", EMNLP 2025,
    https://arxiv.org/abs/2502.11494.

    Args:
        keep: By default a third of the tokens stay.
        pruning_loc: The zero-based layers after which tokens go. By default 1.
        pivots: How many pivots come from the images, and as many from the question.
    """

    method: ClassVar[str] = "dart"
    ratio: ClassVar[float] = 1 / 3
    pivots: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_integer(self.pivots) or self.pivots < 1:
            raise InputError(f"pivots must be a whole number from 1 up; got {self.pivots!r}.")

    def find_batch_raters(self, embeddings: Tensor, visual: Ragged, text: Ragged) -> Tensor:
        return torch.ones_like(text.values, dtype=torch.bool)

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        visual, raters, device = view.visual, view.raters, view.outputs.device
        key_sizes = view.keys[:, :, -view.outputs.shape[1] :].float().abs().sum((1, 3))  # (batch, length)
        own = visual.ranking(key_sizes.gather(1, visual.values)).span(0, step.kept.clip(max=self.pivots))
        asked = raters.ranking(key_sizes.gather(1, raters.values)).span(0, raters.lengths.clip(max=self.pivots))
        pivots = own.select(visual.values).followed_by(asked.select(raters.values))
        pivot_states = normalize(take(view.outputs, pivots.values).float(), dim=2)
        similarity = pivot_states.bmm(normalize(take(view.outputs, visual.values).float(), dim=2).mT)
        chosen = torch.zeros_like(visual.values, dtype=torch.bool).scatter(1, own.values, ~own.padding) | visual.padding
        parts, turns = np.maximum(pivots.lengths, 1), np.arange(similarity.shape[1])[:, None]
        counts = -((turns - (step.kept - own.lengths)) // parts) * (turns < parts)  # each pivot fills an equal part
        wanted = send(np.stack([length_mask(count, chosen.shape[1]) for count in counts]), device)
        for to_pivot, first in zip(similarity.unbind(1), wanted, strict=True):
            order = to_pivot.masked_fill(chosen, torch.inf).argsort(stable=True)
            chosen = chosen | first.scatter(1, order, first)
        return chosen.float()
