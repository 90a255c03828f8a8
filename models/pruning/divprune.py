"""DivPrune: the tokens that differ most from each other stay."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .budget import Step
from .schedule import Scheduled
from .scoring import RowView

TOKENS_AT_ONCE = 64  # bounds the memory of comparing every token with every other


@dataclass(frozen=True, kw_only=True)
class DivPrune(Scheduled):
    """Before the first layer, pick again and again the token that is farthest from all those picked so far.

    Alvar et al., "DivPrune: Diversity-based Visual Token Pruning for Large Multimodal Models", CVPR 2025,
    https://arxiv.org/abs/2503.02175.

    Args:
        keep: By default a tenth of the tokens stay.
    """

    method: ClassVar[str] = "divprune"
    ratio: ClassVar[float] = 0.1

    def scores(self, step: Step, view: RowView) -> Tensor:
        tokens = normalize(view.outputs[view.visual].float(), dim=1)
        to_neighbour = [(part @ tokens.T).topk(2).values[:, 1] for part in tokens.split(TOKENS_AT_ONCE)]
        pick = torch.cat(to_neighbour).argmin(0, keepdim=True)  # start with the loneliest
        likeness = tokens.new_full((len(tokens),), -torch.inf)  # to the nearest picked token; infinite once picked
        for _ in range(step.kept):
            likeness = likeness.maximum(tokens @ tokens[pick][0]).index_fill(0, pick, torch.inf)
            pick = likeness.argmin(0, keepdim=True)
        return likeness
