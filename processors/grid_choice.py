"""How few tiles an image needs, and `tile_grids`, by which the processor tells the model the grids that it has chosen.

That is (batch, images, 4): rows, columns, whether the image is a scene, and a checksum of the settings that chose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

Grid = tuple[int, int]  # rows and columns of tiles
OVERVIEW_ALONE = (0, 0)

LINE_STEP = 4  # every fourth row and column of pixels is enough to judge an image
SCENE_LOSS = 0.12  # an image whose overview loses more of its detail than this may hold small print
BACKGROUND_SPREAD = 0.15  # pixels this near to the median colour count as background
PAGE_BACKGROUND = 0.5  # with this share of background, an image is taken for a page or a chart
NOT_CHOSEN = (0, 0, 0, 0)  # the entry of an image that has the stock processor's tiles, and of padding


@dataclass(frozen=True, kw_only=True)
class GridSettings:
    """The part of `TowerSettings` that chooses a grid."""

    tiles: int | None = None
    detail_loss: float = 0.0
    merge_scenes_below: float = 0.0
    scene_tiles: int | None = None


class GridChoice(NamedTuple):
    grid: Grid
    is_scene: bool = False  # judged only if the settings treat scenes apart


def choose_grid(spectra: list[Tensor], background: float, grid: Grid, edge: int, settings: GridSettings) -> GridChoice:
    """From an image's `edge_spectra` and `background_share`. `grid` is the stock processor's, and `edge` a tile's."""
    if settings.tiles == 1:
        return GridChoice(OVERVIEW_ALONE)
    is_photo = background < PAGE_BACKGROUND
    most = min(filter(None, (settings.tiles, is_photo and settings.scene_tiles)), default=None)
    *smaller, largest = smaller_tilings(grid, most)
    is_plain = settings.scene_tiles is not None or lost_detail(spectra, (1, 1), edge) < SCENE_LOSS
    is_scene = is_photo and is_plain and settings.merge_scenes_below > 0
    fewest = next((one for one in smaller if lost_detail(spectra, one, edge) < settings.detail_loss), largest)
    return GridChoice(fewest, is_scene)


def smaller_tilings(grid: Grid, most: int | None) -> list[Grid]:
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


def checksum(tower: GridSettings | None) -> int:
    """Of all that `choose_grid` reads. It is never 0."""
    chooses_by = tower and (tower.tiles, tower.scene_tiles, tower.detail_loss, tower.merge_scenes_below > 0)
    return crc32(repr(chooses_by).encode()) + 1


def pack_choices(rows: Sequence[Sequence[GridChoice | None]], tower: GridSettings) -> Tensor:
    most = max(map(len, rows))
    padded = ([*row, *[None] * (most - len(row))] for row in rows)
    return torch.tensor(
        [[(*one.grid, one.is_scene, checksum(tower)) if one else NOT_CHOSEN for one in row] for row in padded]
    )
