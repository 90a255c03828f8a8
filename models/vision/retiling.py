"""Cutting an image into fewer tiles than the processor did, which enlarges every image to the same size."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...processors.grid_choice import (
    OVERVIEW_ALONE,
    Grid,
    GridChoice,
    background_share,
    choose_grid,
    edge_spectra,
    smaller_tilings,
)
from ..batching import chunk_size, own_precision, send
from .tower_settings import TowerSettings

LOBES = 3
BLOCK = 16  # lines of the output


class Retiled(NamedTuple):
    tiles: Tensor  # row by row, then the overview
    grid: Grid
    is_scene: bool = False


def retile_images(images: Sequence[Tensor], grids: Sequence[Grid], settings: TowerSettings) -> list[Retiled]:
    """From the processor's tiles to those that are encoded. Images of one grid are judged and resized together."""
    retiled: dict[int, Retiled] = {}
    for grid in dict.fromkeys(grids):
        indices = [index for index, own in enumerate(grids) if own == grid]
        tiles = torch.stack([images[index] for index in indices]) if len(indices) > 1 else images[indices[0]][None]
        with own_precision(tiles.device):
            retiled |= dict(zip(indices, _retile_alike(tiles, grid, settings), strict=True))
    return [retiled[index] for index in range(len(images))]


def _retile_alike(tiles: Tensor, grid: Grid, settings: TowerSettings) -> list[Retiled]:
    """`tiles` are (images, tiles, channels, edge, edge)."""
    overviews, edge = tiles[:, -1:], tiles.shape[-1]
    if grid == OVERVIEW_ALONE or settings.tiles == 1:
        return [Retiled(overview, OVERVIEW_ALONE) for overview in overviews]
    images = joined(tiles[:, :-1], grid)
    choices, scenes = zip(*_judged(images.detach(), overviews.detach(), grid, settings), strict=True)
    results = dict(enumerate(tiles))
    for fewer in dict.fromkeys(one for one in choices if one != grid):
        indices = [index for index, one in enumerate(choices) if one == fewer]
        own = slice(None) if len(indices) == len(tiles) else send(np.array(indices), tiles.device)
        parts = cut_into(images[own], fewer, edge)
        results |= dict(zip(indices, torch.cat([parts, overviews[own]], dim=1), strict=True))
    return [Retiled(*fields) for fields in zip(results.values(), choices, scenes, strict=True)]


def _judged(images: Tensor, overviews: Tensor, grid: Grid, settings: TowerSettings) -> list[GridChoice]:
    """`choose_grid` for each image. One host-device sync."""
    *smaller, largest = smaller_tilings(grid, settings.tiles)
    if not (settings.merge_scenes_below or settings.scene_tiles) and not (settings.detail_loss and smaller):
        return [GridChoice(largest)] * len(images)
    parts, edge = [*edge_spectra(images), background_share(overviews[:, 0])], overviews.shape[-1]
    on_host = torch.cat(parts, dim=1).cpu().split([part.shape[1] for part in parts], dim=1)
    return [choose_grid(spectra, float(share), grid, edge, settings) for *spectra, share in zip(*on_host, strict=True)]


def joined(tiles: Tensor, grid: Grid) -> Tensor:
    """From (..., tiles, channels, edge, edge), the image that they were cut from: (..., channels, height, width)."""
    *others, _, channels, height, width = tiles.shape
    by_pixel = tiles.unflatten(-4, grid).movedim((-5, -4), (-4, -2))
    return by_pixel.reshape(*others, channels, grid[0] * height, grid[1] * width)


def cut_into(images: Tensor, grid: Grid, edge: int) -> Tensor:
    """Scale (images, channels, height, width) to a grid, and give (images, tiles, channels, edge, edge)."""
    scaled = resized(images, grid[0] * edge, grid[1] * edge).to(images.dtype)
    return scaled.reshape(len(images), -1, grid[0], edge, grid[1], edge).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def resized(images: Tensor, height: int, width: int) -> Tensor:
    """Filtered as the processor does it. The overshoot at edges is cut off."""
    images = images.float()
    limits = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return lanczos_resize(images, height, width).clamp(*limits)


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
    """Resize the last two dimensions as Pillow does. torch's own Lanczos is recent, CPU-only and has no gradients."""
    *others, old_height, old_width = images.shape
    down, across = Filter.between(old_height, height, images.device), Filter.between(old_width, width, images.device)
    parts = images.flatten(0, -3).split(chunk_size(images.device, old_height * old_width))
    return torch.cat([across.apply(down.apply(part)) for part in parts]).view(*others, height, width)
