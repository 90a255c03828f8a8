"""Where in the picture each visual token lies, for each way in which a processor cuts up an image."""

from math import isqrt
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape

from ..models.idefics3.tile_layout import read_layout
from ..models.pruning.report import RowReport
from ..models.pruning.retiling import OVERVIEW_ALONE, Grid, retile
from ..models.pruning.settings import PruningSettings
from ..models.pruning.tower_settings import TowerSettings

NO_TOKEN = -1  # for the cells of a grid's padding


class View(NamedTuple):
    """An image as tiles, and the column of the token for each of their cells."""

    tiles: Tensor  # (tiles, 3, height, width), row by row and then the overview
    grid: Grid
    columns: Tensor  # (tiles, rows, columns)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the joined tiles."""
        rows, columns = (1, 1) if self.grid == OVERVIEW_ALONE else self.grid
        return rows * self.tiles.shape[2], columns * self.tiles.shape[3]


def views(model: Any, inputs: Any, settings: PruningSettings, report: RowReport) -> tuple[View, View]:
    """The image as the processor gave it, and as the tower saw it."""
    if "image_grid_thw" in inputs:
        return (_qwen_view(model.config.vision_config, inputs, report),) * 2
    if hasattr(model.config, "image_grid_pinpoints"):
        return (_anyres_view(model.model, inputs, report),) * 2
    if "spatial_shapes" in inputs:
        return (_native_view(inputs, report),) * 2
    tiles, columns = inputs["pixel_values"].flatten(0, -4), report.visual.cpu()
    side = isqrt(len(columns) // len(tiles))
    cells = columns[-len(tiles) * side**2 :].view(-1, side, side)  # a class token comes first, and has no place
    if not model.config.tiled:
        return (View(tiles, OVERVIEW_ALONE, cells),) * 2
    ids = inputs["input_ids"][0]
    layouts = read_layout(ids, ids == model.config.image_token_id, side**2)
    if len(layouts) > 1:
        raise ValueError("The prompt does not say how the tiles lie, so they cannot be drawn. Check the tokenizer.")
    fewer, grid, _ = retile(tiles, layouts[0].grid, settings.tower or TowerSettings())
    return View(tiles, layouts[0].grid, cells), View(fewer, grid, cells[layouts[0].places(grid)])


def _native_view(inputs: Any, report: RowReport) -> View:
    """An image that came as a list of patches, with a token for each."""
    rows, columns = inputs["spatial_shapes"][0].tolist()
    patches = inputs["pixel_values"][0, : rows * columns]
    edge = isqrt(patches.shape[1] // 3)
    image = rearrange(patches, "(rows columns) (y x rgb) -> 1 rgb (rows y) (columns x)", rows=rows, y=edge, x=edge)
    return View(image, OVERVIEW_ALONE, report.visual.cpu().view(1, rows, columns))


def _qwen_view(tower: Any, inputs: Any, report: RowReport) -> View:
    """A token is a square of patches, and each patch holds the still image once for each frame."""
    merge, edge = tower.spatial_merge_size, tower.patch_size
    rows, columns = (inputs["image_grid_thw"][0, 1:] // merge).tolist()
    pattern = "(rows columns i j) (rgb frames y x) -> frames rgb (rows i y) (columns j x)"
    frames = rearrange(inputs["pixel_values"], pattern, rows=rows, i=merge, j=merge, rgb=3, y=edge, x=edge)
    return View(frames[:1], OVERVIEW_ALONE, report.visual.cpu().view(1, rows, columns))


def _anyres_view(backbone: Any, inputs: Any, report: RowReport) -> View:
    """The model lays out each cell's coordinates as it does its features, which cuts the padding and may shrink."""
    tiles, columns, tower = inputs["pixel_values"][0], report.visual.cpu(), backbone.config.vision_config
    side, sizes = tower.image_size // tower.patch_size, inputs["image_sizes"].cpu()
    grid = get_anyres_image_grid_shape(sizes[0], backbone.config.image_grid_pinpoints, tower.image_size)
    ys, xs = (torch.arange(side * count).float() for count in grid)
    cells = torch.cartesian_prod(ys, xs).view(len(ys), len(xs), 2)
    by_tile = rearrange(cells, "(r y) (c x) axes -> (r c) (y x) axes", y=side, x=side)
    (packed,) = backbone.pack([torch.cat([by_tile[:1], by_tile])], torch.full((2,), -1.0), {"image_sizes": sizes})
    per_line = int((packed[side**2 :, 0] < 0).nonzero()[0]) + 1
    places, lines = (part[side**2 :].unflatten(0, (-1, per_line))[:, :-1] for part in (packed, columns))
    (rows, in_rows), (across, in_columns) = _nearest(ys, places[:, 0, 0]), _nearest(xs, places[0, :, 1])
    owners = lines[rows][:, across].where(in_rows[:, None] & in_columns, NO_TOKEN)
    owners = rearrange(owners, "(r y) (c x) -> (r c) y x", y=side, x=side)
    return View(tiles.roll(-1, 0), grid, torch.cat([owners, columns[: side**2].view(1, side, side)]))


def _nearest(cells: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis: each cell's nearest token, and whether that covers it."""
    distance, nearest = (cells[:, None] - tokens).abs().min(1)
    return nearest, distance <= (tokens.diff().max() if len(tokens) > 1 else 1) / 2 + 1e-3
