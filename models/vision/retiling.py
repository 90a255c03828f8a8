"""Cutting an image into fewer tiles than the processor did, which enlarges every image to the same size."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import chunk_size, own_precision, send
from .tower_settings import TowerSettings

Grid = tuple[int, int]  # rows and columns of tiles
OVERVIEW_ALONE = (0, 0)

LINE_STEP = 4  # every fourth row and column of pixels is enough to judge an image
SCENE_LOSS = 0.12  # an image whose overview loses more of its detail than this may hold small print
BACKGROUND_SPREAD = 0.15  # pixels this near to the median colour count as background
PAGE_BACKGROUND = 0.5  # with this share of background, an image is taken for a page or a chart
LOBES = 3
BLOCK = 16  # lines of the output


class GridChoice(NamedTuple):
    grid: Grid
    is_scene: bool = False  # judged only if the settings treat scenes apart


class Retiled(NamedTuple):
    tiles: Tensor  # row by row, then the overview
    grid: Grid
    is_scene: bool = False


def retile(tiles: Tensor, grid: Grid, settings: TowerSettings) -> Retiled:
    """From the processor's tiles of one image to those that are to be encoded."""
    return retile_images([tiles], [grid], settings)[0]


def retile_images(images: Sequence[Tensor], grids: Sequence[Grid], settings: TowerSettings) -> list[Retiled]:
    """`retile` for several images. Those of one grid are judged together, and resized together if they end alike."""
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
    *smaller, largest = _grids(grid, settings.tiles)
    if not (settings.merge_scenes_below or settings.scene_tiles) and not (settings.detail_loss and smaller):
        return [GridChoice(largest)] * len(images)
    parts, edge = [*edge_spectra(images), background_share(overviews[:, 0])], overviews.shape[-1]
    on_host = torch.cat(parts, dim=1).cpu().split([part.shape[1] for part in parts], dim=1)
    return [choose_grid(spectra, float(share), grid, edge, settings) for *spectra, share in zip(*on_host, strict=True)]


def choose_grid(spectra: list[Tensor], background: float, grid: Grid, edge: int, settings: TowerSettings) -> GridChoice:
    """From an image's `edge_spectra` and `background_share`. `grid` is the stock processor's, and `edge` a tile's."""
    if settings.tiles == 1:
        return GridChoice(OVERVIEW_ALONE)
    is_photo = background < PAGE_BACKGROUND
    most = min(filter(None, (settings.tiles, is_photo and settings.scene_tiles)), default=None)
    *smaller, largest = _grids(grid, most)
    is_plain = settings.scene_tiles is not None or lost_detail(spectra, (1, 1), edge) < SCENE_LOSS
    is_scene = is_photo and is_plain and settings.merge_scenes_below > 0
    fewest = next((one for one in smaller if lost_detail(spectra, one, edge) < settings.detail_loss), largest)
    return GridChoice(fewest, is_scene)


def joined(tiles: Tensor, grid: Grid) -> Tensor:
    """From (..., tiles, channels, edge, edge), the image that they were cut from: (..., channels, height, width)."""
    *others, _, channels, height, width = tiles.shape
    by_pixel = tiles.unflatten(-4, grid).movedim((-5, -4), (-4, -2))
    return by_pixel.reshape(*others, channels, grid[0] * height, grid[1] * width)


def cut_into(images: Tensor, grid: Grid, edge: int) -> Tensor:
    """Scale (images, channels, height, width) to a grid, and give (images, tiles, channels, edge, edge)."""
    scaled = resized(images, grid[0] * edge, grid[1] * edge).to(images.dtype)
    return scaled.reshape(len(images), -1, grid[0], edge, grid[1], edge).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def _grids(grid: Grid, most: int | None) -> list[Grid]:
    """The grids of about the same shape, from 2 to `most` tiles along the longer side.

    The processor rounded the shorter side up to whole tiles. So each size comes first as the processor would most
    likely cut it, and then as wide as it may be.
    """
    longer = max(grid)
    return [
        (ceil((grid[0] - spare) * count / longer), ceil((grid[1] - spare) * count / longer))
        for count in range(2, min(most or longer, longer) + 1)
        for spare in (0.5, 0)
    ] or [grid]


def edge_spectra(images: Tensor) -> list[Tensor]:
    """Down the images and across them, the energy of the steps between pixels, by cycles per image."""
    return [
        step_spectrum(lines.float().mean(-3)) for lines in (images[..., ::LINE_STEP].mT, images[..., ::LINE_STEP, :])
    ]


def step_spectrum(lines: Tensor) -> Tensor:
    """One of `edge_spectra`, from grey (..., lines, length)."""
    energy = torch.view_as_real(torch.fft.rfft(lines.diff(), n=lines.shape[-1])).square().mean(-3).sum(-1)
    return energy / energy.shape[-1]


def lost_detail(spectra: list[Tensor], grid: Grid, edge: int) -> float:
    """The share of that energy which is too fine for a grid of tiles. Enlarged pixels hold none, nor does a blank."""
    lost = sum(float(energy[count * edge // 2 + 1 :].sum()) for energy, count in zip(spectra, grid, strict=True))
    return lost and lost / sum(float(energy.sum()) for energy in spectra)


def background_share(overviews: Tensor) -> Tensor:
    """The share of each image's pixels that have about its median colour: (images, 1)."""
    pixels = overviews[..., ::LINE_STEP, ::LINE_STEP].flatten(2).float()
    from_usual = (pixels - pixels.sort().values[..., pixels.shape[2] // 2, None]).abs().amax(1)
    return (from_usual < BACKGROUND_SPREAD).float().mean(1, keepdim=True)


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
