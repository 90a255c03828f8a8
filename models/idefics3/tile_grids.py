"""`tile_grids`, by which the processor tells the model the grids that it has chosen.

It is (batch, images, 4): rows, columns, whether the image is a scene, and a checksum of the settings that chose. Zeros
stand for an image that has the stock processor's tiles, and for padding.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from ..vision.retiling import Grid, GridChoice
from ..vision.tower_settings import TowerSettings

Entry = Sequence[int]
NOT_CHOSEN = (0, 0, 0, 0)


class ImageTiles(NamedTuple):
    """One image: its grid in the prompt, and its entry of `tile_grids`."""

    grid: Grid
    entry: Entry = NOT_CHOSEN

    @property
    def choice(self) -> GridChoice | None:
        rows, columns, is_scene, settings = self.entry
        return GridChoice((rows, columns), bool(is_scene)) if settings else None

    @property
    def given(self) -> int:
        """How many of `pixel_values`' tiles are its own."""
        return prod((self.choice or self).grid) + 1

    @property
    def omitted(self) -> int:
        """How many more the prompt has."""
        return prod(self.grid) + 1 - self.given


def checksum(tower: TowerSettings | None) -> int:
    """Of all that `choose_grid` reads. It is never 0."""
    chooses_by = tower and (tower.tiles, tower.scene_tiles, tower.detail_loss, tower.merge_scenes_below > 0)
    return crc32(repr(chooses_by).encode()) + 1


def pack_choices(rows: Sequence[Sequence[GridChoice | None]], tower: TowerSettings) -> Tensor:
    most = max(map(len, rows))
    padded = ([*row, *[None] * (most - len(row))] for row in rows)
    return torch.tensor(
        [[(*one.grid, one.is_scene, checksum(tower)) if one else NOT_CHOSEN for one in row] for row in padded]
    )
