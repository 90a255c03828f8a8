"""The baseline that looks at nothing."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ...utils.checks import InputError, is_integer
from ..batching import pad_rows, send
from .schedule import Scheduled
from .scoring import BatchStep, BatchView
from .settings import PruningSettings


@dataclass(frozen=True, kw_only=True)
class RandomChoice(Scheduled):
    """Keep tokens at random, before the first layer. A baseline: a method that does no better has learnt nothing.

    Args:
        keep: By default a third of the tokens stay.
        seed: The same seed gives rows of one size the same choice.
        skip_in_tower: Do not even encode the other tokens. Only for models that tile images.
    """

    method: ClassVar[str] = "random"
    needs_question: ClassVar[bool] = False
    ratio: ClassVar[float] = 1 / 3
    seed: int = 0
    skip_in_tower: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_flags("skip_in_tower")
        if not is_integer(self.seed) or not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be a whole number from 0 up; got {self.seed!r}.")

    @property
    def changes_tower(self) -> bool:
        return self.skip_in_tower or super().changes_tower

    def at_full_resolution(self) -> PruningSettings:
        return PruningSettings.at_full_resolution(replace(self, skip_in_tower=False))

    def _ranks(self, tokens: int) -> Tensor:
        return torch.randperm(tokens, generator=torch.Generator().manual_seed(self.seed), device="cpu")

    def needed_tokens(self, tokens: int, depth: int) -> Tensor | None:
        plan = self.plan(tokens, depth) if self.skip_in_tower else ()
        return self._ranks(tokens) < plan[0].kept if plan else None

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        ranks = {tokens: self._ranks(tokens).numpy() for tokens in set(view.visual.lengths.tolist())}
        return send(-pad_rows([ranks[tokens] for tokens in view.visual.lengths]).astype("float32"), view.outputs.device)
