"""What a method decides at one stage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batching import Ragged
from .budget import Step


class Choice(NamedTuple):
    """What a stage does with one row. All but `clusters` are indices into its visual tokens."""

    kept: Tensor  # (kept,)
    dropped: Tensor  # (dropped,)
    merged: Tensor  # (merged,)
    clusters: Tensor  # (merged,), indices into centres
    centres: Tensor  # (clusters,), in the order in which the new tokens stand


class BatchStep(NamedTuple):
    """The `Step` of each row, field by field. A row that has none keeps all of its tokens."""

    steps: Sequence[Step | None]
    kept: np.ndarray
    merged: np.ndarray
    clusters: np.ndarray

    @classmethod
    def of_rows(cls, steps: Sequence[Step | None], tokens: np.ndarray) -> "BatchStep":
        return cls(steps, *np.array([step[1:] if step else (n, 0, 0) for step, n in zip(steps, tokens, strict=True)]).T)


class BatchChoice(NamedTuple):
    """The `Choice` of each row."""

    order: Ragged  # all of a row's visual tokens: the kept ones, then the merged ones, then the dropped ones
    clusters: Ragged
    centres: Ragged

    @classmethod
    def without_merging(cls, order: Ragged) -> "BatchChoice":
        nothing = order.span(0, np.zeros_like(order.lengths))
        return cls(order, nothing, nothing)

    @classmethod
    def of_rows(cls, choices: Sequence[Choice]) -> "BatchChoice":
        rows = [(torch.cat([one.kept, one.merged, one.dropped]), one.clusters, one.centres) for one in choices]
        return cls(*map(Ragged.from_rows, zip(*rows, strict=True)))

    def row(self, index: int, step: Step) -> Choice:
        kept, merged, dropped = self.order.row(index).tensor_split([step.kept, step.kept + step.merged])
        return Choice(kept, dropped, merged, self.clusters.row(index), self.centres.row(index))
