"""The weights of a decoding step in int8, in one file: the values of all products, and then their scales."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
from torch import Tensor

from ..int8_linear import quantized
from .library import ov
from .nodes import ROWS_AT_ONCE, int8_weight
from .store import stored_once

LIMIT = 127  # the inputs are not in int8, so no CPU overflows


class StepWeights:
    """It must outlive the graph. OpenVINO cannot import a graph with paged attention, so only the weights are kept."""

    def __init__(self, products: Sequence[Sequence[Tensor]]) -> None:
        self._shapes = [(sum(map(len, parts)), parts[0].shape[1]) for parts in products]
        sizes = [rows * columns for rows, columns in self._shapes]
        self._ends = [0, *accumulate([*sizes, *(rows * torch.float32.itemsize for rows, _ in self._shapes)])]
        dtypes = [part.dtype for part in chain(*products)]
        self.stored = stored_once(lambda: self._quantized(products), chain(*products), self._shapes, dtypes)

    def nodes(self) -> Iterator[ov.Node]:
        for values, scales in self._views(self.stored.data):
            yield int8_weight(values, torch.tensor(scales), is_shared=True)

    def _quantized(self, products: Sequence[Sequence[Tensor]]) -> np.ndarray:
        data = np.empty(self._ends[-1], np.uint8)
        for parts, (values, scales) in zip(products, self._views(data), strict=True):
            start = 0
            for rows in (rows for part in parts for rows in part.detach().split(ROWS_AT_ONCE)):
                span = slice(start, start := start + len(rows))
                values[span], scales[span] = map(Tensor.numpy, quantized(rows.to(torch.float32, copy=True), LIMIT))
        return data

    def _views(self, data: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts = [data[start:end] for start, end in pairwise(self._ends)]
        for shape, values, scales in zip(self._shapes, parts, parts[len(self._shapes) :], strict=False):
            yield values.view(np.int8).reshape(shape), scales.view(np.float32)[:, None]
