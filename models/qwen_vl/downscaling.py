"""Scaling a Qwen-VL image down, from the processor's patches. It has no tiles, so one counts as 512 pixels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..batching import own_precision
from ..vision.image_output import LeanImageOutput, in_place_of
from ..vision.retiling import resized
from ..vision.vision_encoder import MediaInput

TILE_PIXELS = 512  # as SmolVLM's


def cells_of(vision: Any, image: MediaInput) -> tuple[int, int]:
    """Its rows and columns of tokens."""
    rows, columns = (image.options["image_grid_thw"][0, 1:] // vision.spatial_merge_size).tolist()
    return rows, columns


def smaller_cells(vision: Any, cells: tuple[int, int], tiles: int) -> tuple[int, int]:
    scale = min(1, tiles * TILE_PIXELS // (vision.patch_size * vision.spatial_merge_size) / max(cells))
    return max(1, round(scale * cells[0])), max(1, round(scale * cells[1]))


def all_smaller_cells(vision: Any, cells: tuple[int, int]) -> Iterator[tuple[int, int]]:
    tiles = 1
    while (smaller := smaller_cells(vision, cells, tiles)) != cells:
        yield smaller
        tiles += 1


def as_picture(vision: Any, image: MediaInput) -> Tensor:
    """(1, 3, height, width). A token is a square of patches, and each patch holds the image once for each frame."""
    (rows, columns), merge, edge = cells_of(vision, image), vision.spatial_merge_size, vision.patch_size
    patches = image.pixels.reshape(rows, columns, merge, merge, 3, -1, edge, edge)[..., 0, :, :]
    return patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * merge * edge, -1)


def downscaled(vision: Any, image: MediaInput, tiles: int) -> MediaInput:
    """With at most so many tiles along its longer side."""
    rows, columns = smaller_cells(vision, cells_of(vision, image), tiles)
    merge, edge = vision.spatial_merge_size, vision.patch_size
    if (rows, columns) == cells_of(vision, image):
        return image
    with own_precision(image.pixels.device):
        picture = resized(as_picture(vision, image), rows * merge * edge, columns * merge * edge)
    patches = picture.reshape(3, rows, merge, edge, columns, merge, edge).permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)
    pixels = patches[:, :, None].expand(-1, -1, vision.temporal_patch_size, -1, -1).flatten(1).to(image.pixels.dtype)
    grid = image.options["image_grid_thw"].new_tensor([[1, rows * merge, columns * merge]])
    return replace(image, pixels=pixels, options={**image.options, "image_grid_thw": grid})


def in_place(tokens: int, smaller: LeanImageOutput) -> LeanImageOutput:
    """For a prompt that has `tokens` for the image. The spare ones take up no position."""
    placed = in_place_of(tokens, smaller.per_token())
    (offsets,), (shown,) = placed["mrope_offsets"], placed["shown"]
    offsets[:, 0] += torch.logical_not(shown).to(offsets)
    return placed
