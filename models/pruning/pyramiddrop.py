"""PyramidDrop: fewer tokens in each quarter of the layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from .fastv import FastV

STAGES = 4


@dataclass(frozen=True, kw_only=True)
class PyramidDrop(FastV):
    """Drop the same share of tokens after each quarter of the layers, by the attention of the prompt's last token.

    Xing et al., "PyramidDrop: Accelerating Your Large Vision-Language Models via Pyramid Visual Redundancy Reduction",
    CVPR 2025, https://arxiv.org/abs/2410.17247.

    Args:
        keep: By default each stage leaves half of its tokens.
        pruning_loc: The zero-based layers after which tokens go. By default 7, 15 and 23 of 32.
        debias: Score without the rotary positions, which favour the tokens nearest to the question.
        as_published: As the authors do, score with the layer after each stage. If false, with the one before it.
    """

    method: ClassVar[str] = "pyramiddrop"
    published_flags: ClassVar[tuple[str, ...]] = ("renumber_positions", "as_published")
    renumber_positions: bool | None = None  # type: ignore[assignment]  # until a model fills it in
    as_published: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_flags("as_published")

    @property
    def scores_with_next_layer(self) -> bool:
        return self.as_published is not False

    def own_layers(self, depth: int) -> Sequence[int]:
        return [stage * depth // STAGES - 1 for stage in range(1, STAGES)]
