"""One image's tiles: those that the prompt has, and those that the processor has made."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...processors.grid_choice import NOT_CHOSEN, Grid, GridChoice

Entry = Sequence[int]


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
