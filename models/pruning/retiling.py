"""Cutting an image into fewer tiles than the processor did, which enlarges every image to the same size."""

from functools import cache
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .tower_settings import TowerSettings

Grid = tuple[int, int]  # rows and columns of tiles
OVERVIEW_ALONE = (0, 0)

LINE_STEP = 4  # every fourth row and column of pixels is enough to judge an image
SCENE_LOSS = 0.12  # an image whose overview loses more of its detail than this may hold small print
BACKGROUND_SPREAD = 0.15  # pixels this near to the median colour count as background
PAGE_BACKGROUND = 0.5  # with this share of background, an image is taken for a page or a chart


class Retiled(NamedTuple):
    tiles: Tensor  # row by row, then the overview
    grid: Grid
    is_scene: bool = False  # judged only if the settings treat scenes apart


def retile(tiles: Tensor, grid: Grid, settings: TowerSettings) -> Retiled:
    """From the processor's tiles of one image to those that the tower is to run on."""
    if grid == OVERVIEW_ALONE or settings.tiles == 1:
        return Retiled(tiles[-1:], OVERVIEW_ALONE)
    image, edge = joined(tiles[:-1], grid), tiles.shape[-1]
    spectra = cache(lambda: edge_spectra(image.detach()))

    def loses_less(fewer: Grid, limit: float) -> bool:
        return limit > 0 and lost_detail(spectra(), fewer, edge) < limit

    is_scene = settings.merge_scenes_below > 0 and loses_less((1, 1), SCENE_LOSS) and not _is_page(tiles[-1])
    *smaller, largest = _grids(grid, settings.tiles)
    rows, columns = fewer = next((one for one in smaller if loses_less(one, settings.detail_loss)), largest)
    if fewer == grid:
        return Retiled(tiles, grid, is_scene)
    image = _resized(image, rows * edge, columns * edge)
    parts = image.unflatten(1, (rows, edge)).unflatten(3, (columns, edge)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return Retiled(torch.cat([parts.to(tiles.dtype), tiles[-1:]]), fewer, is_scene)


def joined(tiles: Tensor, grid: Grid) -> Tensor:
    """The image that the tiles were cut from, (channels, height, width)."""
    return tiles.unflatten(0, grid).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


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


def edge_spectra(image: Tensor) -> list[Tensor]:
    """Down the image and across it, the energy of the steps between pixels, by cycles per image. On the host."""
    spectra = []
    for lines in (image[:, :, ::LINE_STEP].transpose(1, 2), image[:, ::LINE_STEP]):
        steps = lines.float().mean(0).diff(dim=1)
        energy = torch.view_as_real(torch.fft.rfft(steps, n=lines.shape[2])).square().mean(0).sum(1)
        spectra.append((energy / len(energy)).cpu())
    return spectra


def lost_detail(spectra: list[Tensor], grid: Grid, edge: int) -> float:
    """The share of that energy which is too fine for a grid of tiles. Enlarged pixels hold none, nor does a blank."""
    lost = sum(float(energy[count * edge // 2 + 1 :].sum()) for energy, count in zip(spectra, grid, strict=True))
    return lost and lost / sum(float(energy.sum()) for energy in spectra)


def _is_page(overview: Tensor) -> bool:
    pixels = overview[:, ::LINE_STEP, ::LINE_STEP].flatten(1).float()
    from_usual = (pixels - pixels.sort(1).values[:, pixels.shape[1] // 2, None]).abs().amax(0)
    return bool((from_usual < BACKGROUND_SPREAD).float().mean() >= PAGE_BACKGROUND)


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    """Filtered as the processor does it where torch can, which is on the CPU. The overshoot at edges is cut off."""
    mode = "lanczos" if image.device.type == "cpu" and not image.requires_grad else "bicubic"
    image = image.float()
    scaled = interpolate(image[None], (height, width), mode=mode, antialias=True)[0]
    return scaled.clamp(image.amin((1, 2), keepdim=True), image.amax((1, 2), keepdim=True))
