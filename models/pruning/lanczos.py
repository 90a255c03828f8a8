"""Lanczos resizing, as Pillow filters. torch has it only in recent versions, on the CPU, and without gradients."""

from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batching import chunk_size, send

LOBES = 3
BLOCK = 16  # lines of the output


class Filter(NamedTuple):
    """The banded matrix that resizes one axis, as a dense part for each block of the output."""

    weights: Tensor  # (blocks, BLOCK, reach)
    sources: Tensor  # (blocks * reach,), the lines of the input that they weigh
    size: int

    @classmethod
    def between(cls, old: int, size: int, device: torch.device) -> "Filter":
        scale, blocks = old / size, ceil(size / BLOCK)
        spread = max(scale, 1)
        centres = scale * (np.arange(blocks * BLOCK).clip(max=size - 1) + 0.5).reshape(blocks, -1, 1)
        reach = ceil(BLOCK * scale + 2 * LOBES * spread) + 1
        sources = np.floor(centres[:, :1] - LOBES * spread).astype(int) + np.arange(reach)
        offsets = ((sources + 0.5 - centres) / spread).astype(np.float32)
        counts = (abs(offsets) < LOBES) & (sources >= 0) & (sources < old)
        weights = np.sinc(offsets) * np.sinc(offsets / LOBES) * counts
        weights /= weights.sum(2, keepdims=True)
        return cls(send(weights, device), send(sources.clip(0, old - 1).flatten(), device), size)

    def apply(self, planes: Tensor) -> Tensor:
        """From (planes, old, other) to (planes, other, size)."""
        windows = planes.contiguous().index_select(1, self.sources).unflatten(1, (len(self.weights), -1))
        return (self.weights @ windows).flatten(1, 2)[:, : self.size].mT


def lanczos_resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resize the last two dimensions of a float32 tensor."""
    *others, old_height, old_width = images.shape
    down, across = Filter.between(old_height, height, images.device), Filter.between(old_width, width, images.device)
    parts = images.flatten(0, -3).split(chunk_size(images.device, old_height * old_width))
    return torch.cat([across.apply(down.apply(part)) for part in parts]).view(*others, height, width)
