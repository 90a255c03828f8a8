"""How a prompt lays out its images' tiles. It is read from the tokens, since the model has no tokenizer.

The processor writes a tile as a delimiter, a tag and its image tokens. A line break ends each row of tiles. The
overview of the whole image comes last, under a tag of its own, and a delimiter closes it.
"""

import warnings
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ...processors.grid_choice import OVERVIEW_ALONE, Grid


@dataclass(frozen=True)
class TiledImage:
    """For each tile, row by row and then the overview: the columns of its delimiter and of its first image token."""

    grid: Grid
    opens: tuple[int, ...]
    starts: tuple[int, ...]
    tile_tokens: int

    def surplus(self, shown: list[bool]) -> list[slice]:
        """The tokens to leave out so that the rest is the processor's prompt for the `shown` tiles."""
        if all(shown):
            return []
        if not any(shown[:-1]):
            return [slice(self.opens[0], self.opens[-1])]
        ends = [start + self.tile_tokens for start in self.starts]
        spans = [slice(self.opens[tile], ends[tile]) for tile, stays in enumerate(shown) if not stays]
        later_rows = range(self.grid[1], len(shown) - 1, self.grid[1])
        return spans + [slice(ends[tile - 1], self.opens[tile]) for tile in later_rows if not shown[tile]]


def tile_indices(given: Grid, grid: Grid) -> list[int]:
    """Of the `given` grid's tiles, those whose tags a smaller one takes over: the top left ones, and the overview."""
    return [*(row * given[1] + column for row in range(grid[0]) for column in range(grid[1])), given[0] * given[1]]


def read_layouts(tokens: Tensor, visual: Tensor, tile_tokens: int) -> list[list[TiledImage]]:
    """The images of each row. `tokens` are the ids or embeddings, and `visual` marks the image tokens."""
    if tokens.ndim == 3:
        tokens = tokens.detach().float().flatten(0, 1).unique(dim=0, return_inverse=True)[1].view_as(visual)
    rows = torch.stack([tokens.to(visual.device), visual], dim=1).cpu().numpy()
    return [_images(ids.tolist(), mask.nonzero()[0][::tile_tokens].tolist(), tile_tokens) for ids, mask in rows]


def _images(ids: list[int], starts: list[int], tile_tokens: int) -> list[TiledImage]:
    if not starts:
        return []
    closing = starts[-1] + tile_tokens
    gaps = [range(begin + tile_tokens, end) for begin, end in pairwise([-tile_tokens, *starts])]
    delimiter = ids[closing] if closing < len(ids) else None
    opens = [next((column for column in reversed(gap) if ids[column] == delimiter), -1) for gap in gaps]
    if -1 in opens:
        return _one_by_one(starts, tile_tokens)
    tags = [ids[begin:end] for begin, end in zip(opens, starts, strict=True)]
    stops = [tile + 1 for tile, tag in enumerate(tags) if tag == tags[-1]]
    images = []
    for first, stop in pairwise([0, *stops]):
        row_ends = [tile - first for tile in range(first + 1, stop) if opens[tile] > gaps[tile].start]
        if (grid := _grid(row_ends, stop - first - 1)) is None:
            images += _one_by_one(starts[first:stop], tile_tokens)
        else:
            images.append(TiledImage(grid, tuple(opens[first:stop]), tuple(starts[first:stop]), tile_tokens))
    return images


def _grid(row_ends: list[int], tiles: int) -> Grid | None:
    if not tiles:
        return OVERVIEW_ALONE
    is_even = row_ends and row_ends == list(range(row_ends[0], tiles + 1, row_ends[0])) and row_ends[-1] == tiles
    return (len(row_ends), row_ends[0]) if is_even else None


def _one_by_one(starts: list[int], tile_tokens: int) -> list[TiledImage]:
    if len(starts) > 1:
        warnings.warn(
            "The prompt does not lay out its tiles as the model's processor does, so they cannot be joined into fewer. "
            "Each is taken for an image of its own.",
            stacklevel=2,
        )
    return [TiledImage(OVERVIEW_ALONE, (start,), (start,), tile_tokens) for start in starts]
