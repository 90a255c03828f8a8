"""DART: the tokens least like a few pivots stay."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .budget import Step, is_integer
from .schedule import BetweenLayers
from .scoring import RowView, ranking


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
            raise ValueError(f"pivots must be a whole number from 1 up; got {self.pivots!r}.")

    def find_raters(self, visual: Tensor, text: Tensor) -> Tensor:
        return torch.ones(len(text), dtype=torch.bool, device=text.device)

    def scores(self, step: Step, view: RowView) -> Tensor:
        key_sizes = view.keys[:, -len(view.outputs) :].float().abs().sum((0, 2))  # (length,)
        own = ranking(key_sizes[view.visual])[: min(self.pivots, step.kept)]
        pivots = torch.cat([view.visual[own], view.raters[ranking(key_sizes[view.raters])[: self.pivots]]])
        states = normalize(view.outputs.float(), dim=1)
        chosen = states.new_zeros(len(view.visual)).index_fill(0, own, 1)
        for turn, likeness in enumerate(states[pivots] @ states[view.visual].T):  # each pivot fills an equal part
            count = len(range(turn, step.kept - len(own), len(pivots)))
            chosen = chosen.index_fill(0, ranking(-likeness.masked_fill(chosen > 0, torch.inf))[:count], 1)
        return chosen
