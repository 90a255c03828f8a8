"""Resizing uint8 images on any device, in the fixed-point arithmetic that gives Pillow's result to the bit."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

BITS = 22  # of a weight's fraction
VALUES_AT_ONCE = 1 << 26


def _linear(x: np.ndarray) -> np.ndarray:
    return 1 - x


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys' kernel, with a = -0.5."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))


def _lanczos(x: np.ndarray) -> np.ndarray:
    return np.sinc(x) * np.sinc(x / 3)


FILTERS: dict[int, tuple[Callable[[np.ndarray], np.ndarray], int]] = {  # each with how far it reaches
    Resampling.BILINEAR: (_linear, 1),
    Resampling.BICUBIC: (_cubic, 2),
    Resampling.LANCZOS: (_lanczos, 3),
}


def resampled(image: Tensor, height: int, width: int, resample: int) -> Tensor:
    """(channels, height, width). Values are rounded between the two passes, so their order counts."""
    rows_less, columns_less = image.shape[1] - height, image.shape[2] - width
    passes = [(2, width), (1, height)]
    for axis, size in passes[::-1] if rows_less > max(0, 2 * columns_less) and _pillow_reorders() else passes:
        if image.shape[axis] != size:
            image = _along_rows(image.movedim(axis, 2), size, resample).movedim(2, axis)
    return image


@cache
def _pillow_reorders() -> bool:
    """Whether it starts with the height where that shrinks much more than the width. Older versions never do."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 8), np.uint8))
    return image.resize((16, 8)) == image.resize((8, 8)).resize((16, 8))


def _along_rows(image: Tensor, size: int, resample: int) -> Tensor:
    sources, weights = torch.from_numpy(_taps(image.shape[2], size, resample)).to(image.device)
    parts = []
    for rows in image.split(max(1, VALUES_AT_ONCE // (len(image) * weights.numel())), dim=1):
        sums = (rows.index_select(2, sources.flatten()).unflatten(2, weights.shape) * weights).sum(2, dtype=torch.int32)
        parts.append(((sums + (1 << BITS - 1)) >> BITS).clamp(0, 255).to(torch.uint8))
    return torch.cat(parts, dim=1)


@lru_cache(64)
def _taps(given: int, size: int, resample: int) -> np.ndarray:
    """(2, taps, size): the pixels that each new one is made of, and their weights."""
    (kernel, reach), scale = FILTERS[resample], given / size
    stretch, centres = max(scale, 1), (np.arange(size) + 0.5) * scale
    first, end = ((centres + side * reach * stretch + 0.5).astype(int).clip(0, given) for side in (-1, 1))
    sources = first + np.arange((end - first).max())[:, None]
    distances = np.abs((sources - centres + 0.5) / stretch)
    weights = np.where((sources < end) & (distances < reach), kernel(distances), 0)
    weights = weights / weights.sum(0) * (1 << BITS)
    return np.stack([sources.clip(max=given - 1), np.trunc(weights + 0.5 * np.sign(weights))]).astype(np.int32)
