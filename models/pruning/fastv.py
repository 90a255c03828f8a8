"""FastV: after two layers, the tokens that the prompt's end attends to stay."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from .schedule import BetweenLayers
from .scoring import BatchStep, BatchView, rater_attention, without_positions


@dataclass(frozen=True, kw_only=True)
class FastV(BetweenLayers):
    """Drop tokens once, early, by the attention of the prompt's last token.

    Chen et al., "An Image is Worth 1/2 Tokens After Layer 2", ECCV 2024, https://arxiv.org/abs/2403.06764.

    Args:
        keep: By default half of the tokens stay.
        pruning_loc: The zero-based layers after which tokens go. By default 1.
        debias: Score without the rotary positions, which favour the tokens nearest to the question.
    """

    method: ClassVar[str] = "fastv"
    ratio: ClassVar[float] = 0.5
    debias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_flags("debias")

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        return rater_attention(without_positions(view) if self.debias else view)
