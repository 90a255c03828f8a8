"""What the methods share that cut the tokens by one fixed ratio, once or several times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import ClassVar

import torch
from torch import Tensor

from ...utils.checks import InputError
from ..batching import Ragged
from .budget import BEFORE_LAYERS, Plan, Step, checked_layers, fit_counts, mean_tokens, require_depth
from .scoring import BatchChoice, BatchStep, BatchView, RowView, last_tokens, ranking
from .settings import PruningSettings


@dataclass(frozen=True, kw_only=True)
class Scheduled(PruningSettings):
    """A method gives `batch_scores` or `scores`, or chooses by itself. By default it does so before the first layer."""

    ratio: ClassVar[float]  # the share that each stage leaves when no `keep` is given

    def layers(self, depth: int) -> Sequence[int]:
        return [BEFORE_LAYERS]

    def plan(self, tokens: int, depth: int) -> Plan:
        layers = self.layers(depth)
        ratio = self.ratio if self.keep is None else _ratio_for(self.keep, layers, depth)
        shape = [ratio ** (stage + 1) for stage in range(len(layers))]
        if self.keep is None:
            return self._steps(layers, [max(1, round(share * tokens)) for share in shape], tokens)
        steps = partial(self._steps, layers, live=tokens)
        budget = self.keep * tokens
        return steps(fit_counts(lambda counts: mean_tokens(steps(counts), tokens, depth), budget, shape, tokens))

    def _steps(self, layers: Sequence[int], counts: Sequence[int], live: int) -> Plan:
        steps = []
        for layer, count in zip(layers, counts, strict=True):
            if count < live:
                steps.append(self.step(layer, count, live))
                live = count
        return tuple(steps)

    def step(self, layer: int, remaining: int, live: int) -> Step:
        return Step(layer, remaining)

    def find_batch_raters(self, embeddings: Tensor, visual: Ragged, text: Ragged) -> Tensor:
        return last_tokens(text, embeddings.device)

    def scores(self, step: Step, view: RowView) -> Tensor:
        """One number for each visual token. The highest stay."""
        batch = BatchView.of_row(view)
        return self.batch_scores(BatchStep.of_rows([step], batch.visual.lengths), batch)[0]

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        """`scores` for all rows: (batch, visual). Those of the padding are not read."""
        raise NotImplementedError

    def choose_batch(self, step: BatchStep, view: BatchView) -> BatchChoice:
        if type(self).scores is Scheduled.scores:
            return BatchChoice.without_merging(view.visual.ranking(self.batch_scores(step, view)))
        orders = [
            ranking(self.scores(own, view.row(index))) if own else torch.arange(tokens, device=view.outputs.device)
            for index, (own, tokens) in enumerate(zip(step.steps, view.visual.lengths.tolist(), strict=True))
        ]
        return BatchChoice.without_merging(Ragged.from_rows(orders))


@dataclass(frozen=True, kw_only=True)
class BetweenLayers(Scheduled):
    """Chooses after the layers in `pruning_loc`, or else after the method's own, moved forward for a tight budget."""

    pruning_loc: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pruning_loc is not None:
            object.__setattr__(self, "pruning_loc", checked_layers(self.pruning_loc))

    def own_layers(self, depth: int) -> Sequence[int]:
        return [1]  # "K = 2" in the papers: two layers see every token

    def layers(self, depth: int) -> Sequence[int]:
        if self.pruning_loc is not None:
            return self.pruning_loc
        layers = sorted({max(0, min(layer, depth - 2)) for layer in self.own_layers(depth)})
        while self.keep is not None and layers[0] > 0 and (layers[0] + 1) / depth >= self.keep:
            layers = [layer - 1 for layer in layers]
        return layers

    def check(self, depth: int) -> None:
        layers = self.layers(depth)
        require_depth(layers, depth)
        least = (layers[0] + 1) / depth
        if self.keep is not None and self.keep < least:
            raise InputError(
                f"keep={self.keep} is out of reach when pruning starts after layer {layers[0]} of {depth}. "
                f"Raise it to at least {ceil(least * 1000) / 1000}"
                + (", or start pruning_loc earlier." if layers[0] else ".")
            )


def _ratio_for(keep: float, layers: Sequence[int], depth: int) -> float:
    """The ratio, in hundredths, at which the mean over the layers' inputs comes nearest to `keep`."""
    stages_before = [sum(stage < layer for stage in layers) for layer in range(depth)]
    ratios = [hundredths / 100 for hundredths in range(1, 101)]
    return min(ratios, key=lambda ratio: abs(sum(ratio**stages for stages in stages_before) / depth - keep))
