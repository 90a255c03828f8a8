"""Token counts per stage. They follow from the number of visual tokens alone, so they are known in advance."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...utils.checks import InputError, is_integer

BEFORE_LAYERS = -1  # the "layer" of a stage that chooses among the embeddings


class Step(NamedTuple):
    """After `layer`, `kept` visual tokens stay and `merged` others become `clusters` new ones. The rest are dropped."""

    layer: int
    kept: int
    merged: int = 0
    clusters: int = 0

    @property
    def remaining(self) -> int:
        return self.kept + self.clusters


Plan = tuple[Step, ...]


def mean_tokens(plan: Plan, tokens: int, depth: int, *, at_output: bool = False) -> float:
    """The mean number of visual tokens over the layers' inputs, which is the work done, or over their outputs."""
    total = tokens * depth
    for step in plan:
        total -= (tokens - step.remaining) * (depth - step.layer - (not at_output))
        tokens = step.remaining
    return total / depth


def fit_counts(cost: Callable[[Sequence[int]], float], budget: float, shape: Sequence[float], tokens: int) -> list[int]:
    """The largest counts, in about the proportions of `shape`, whose `cost` is within `budget`. None is below 1."""

    def largest(counts_for: Callable[[int], list[int]], start: int, stop: int) -> list[int]:
        fitting = bisect_right(range(start, stop + 1), budget + 1e-9, key=lambda value: cost(counts_for(value)))
        return counts_for(start + max(fitting - 1, 0))

    def topped_up(counts: list[int], stage: int) -> list[int]:
        return largest(lambda count: [*counts[:stage], count, *counts[stage + 1 :]], counts[stage], tokens)

    counts = largest(lambda scale: [max(1, int(scale * share)) for share in shape], 1, int(tokens / min(shape)) + 1)
    for stage in range(len(counts)):  # spend what rounding left over
        counts = topped_up(counts, stage)
    return counts


def checked_layers(layers: Sequence[int]) -> tuple[int, ...]:
    whole = isinstance(layers, Sequence) and len(layers) > 0 and all(map(is_integer, layers))
    if not whole or any(earlier >= later for earlier, later in pairwise([-1, *layers])):
        raise InputError(
            f"pruning_loc must list layers from 0 up, in rising order, such as [2, 6, 15]; got {layers!r}."
        )
    return tuple(map(int, layers))


def require_depth(layers: Sequence[int], depth: int) -> None:
    if layers[-1] >= depth:
        raise InputError(f"pruning_loc has layer {layers[-1]}, but this model's layers are 0 to {depth - 1}.")
