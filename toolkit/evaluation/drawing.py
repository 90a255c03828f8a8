"""Pictures of what became of an image, stage by stage. They show the pixels that the model got."""

from collections.abc import Iterator, Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.pruning.budget import BEFORE_LAYERS
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.models.vision.retiling import joined
from leanvlm.models.vision.tower_settings import EncoderSettings
from leanvlm.models.vision.vision_encoder import NO_TOKEN, STOCK_ENCODER
from leanvlm.processors.grid_choice import OVERVIEW_ALONE, Grid
from leanvlm.utils.checks import InputError

KEPT, MERGED, DROPPED, SKIPPED = range(4)
NAMES = ("kept", "merged", "dropped", "skipped")
TINTS = np.array([(0, 0, 0, 0), (0, 114, 178, 120), (213, 94, 0, 170), (60, 60, 60, 190)], dtype=np.uint8)
LINE = (230, 159, 0)
EDGE, GAP, CAPTION, PER_ROW = 480, 12, 26, 2  # pixels, and panels in a row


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


def views(model: PrunedHead, inputs: BatchFeature, settings: PruningSettings, report: RowReport) -> tuple[View, View]:
    """The image as the processor gave it, and as it was encoded."""
    encoder, columns = model.model, report.visual.cpu()
    image, *others = encoder.split_media(encoder.separate_media(inputs)[1]["image"])
    if others:
        raise InputError("The prompt does not say how the tiles lie, so they cannot be drawn. Check the tokenizer.")

    def view(settings: EncoderSettings, skipped: Tensor | None) -> View:
        shown = None if skipped is None else ~torch.isin(columns, skipped.cpu())
        cells, grid = encoder.token_map(image, len(columns), shown)
        return View(encoder.tile_pixels(image, settings), grid, columns[cells].where(cells != NO_TOKEN, NO_TOKEN))

    return view(STOCK_ENCODER, None), view(model.config.resolve_pruning(settings).encoder, report.skipped)


class Panel(NamedTuple):
    caption: str
    view: View
    fates: Tensor  # (tiles, rows, columns): for each token or patch, one of KEPT, MERGED, DROPPED and SKIPPED


def panels(model: PrunedHead, inputs: BatchFeature, settings: PruningSettings, report: RowReport) -> list[Panel]:
    """For a request with one image: the processor's tiles, what was encoded, and each stage after it."""
    given, seen = views(model, inputs, settings, report)
    untouched = _untouched(given)
    if len(seen.tiles) < len(given.tiles):
        untouched[:-1] = SKIPPED
    result = [Panel(f"Processor: {_tiles(given)}, {len(report.visual)} tokens", given, untouched)]
    if report.patch_work is not None:
        caption = f"Tower: {_tiles(seen)}, {report.tower_keep:.0%} of the patches"
        result.append(Panel(caption, seen, _patch_fates(seen, report.visual, report.patch_work)))
    return [*result, *_stages(seen, report)]


def _untouched(view: View) -> Tensor:
    return torch.where(view.columns == NO_TOKEN, SKIPPED, KEPT)


def _tiles(view: View) -> str:
    return "the whole image" if view.grid == OVERVIEW_ALONE else "{} x {} tiles and the overview".format(*view.grid)


def _patch_fates(view: View, visual: Tensor, patch_work: Tensor) -> Tensor:
    work = patch_work.cpu()[torch.searchsorted(visual.cpu(), view.columns)]
    work = work.masked_fill(view.columns[..., None] == NO_TOKEN, 0)
    work = work.unflatten(-1, (isqrt(work.shape[-1]), -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return torch.where(work == 1, KEPT, torch.where(work > 0, MERGED, SKIPPED))


def _stages(view: View, report: RowReport) -> Iterator[Panel]:
    """A token that was merged shares the later fate of the token that it went into."""
    fates, heirs = _untouched(view), view.columns
    for stage in report.stages:
        fates = fates.masked_fill(torch.isin(heirs, stage.merged.cpu()), MERGED)
        fates = fates.masked_fill(torch.isin(heirs, stage.dropped.cpu()), DROPPED)
        into = torch.arange(int(report.visual.max()) + 1).index_copy(0, stage.merged.cpu(), stage.merged_into.cpu())
        heirs = heirs.where(heirs == NO_TOKEN, into[heirs])
        when = "Before the first layer" if stage.layer == BEFORE_LAYERS else f"After layer {stage.layer}"
        merged = f", {len(stage.merged)} merged into {len(stage.centres)}" * bool(len(stage.merged))
        yield Panel(f"{when}: {len(stage.kept)} kept{merged}, {len(stage.dropped)} dropped", view, fates)


def draw(panels: Sequence[Panel], image_processor: BaseImageProcessor, aspect: float, title: str) -> Image.Image:
    """`aspect` is the width over the height at which to show the tiles, which the processor may have stretched."""
    aspect = min(max(aspect, 1 / 3), 3)
    size = round(EDGE * min(aspect, 1)), round(EDGE / max(aspect, 1))
    pictures, font = [_picture(panel, image_processor, size) for panel in panels], ImageFont.load_default(15)
    width = GAP + max(EDGE, *(picture.width for picture in pictures))
    height, per_row = size[1] + CAPTION + GAP, min(PER_ROW, len(panels))
    sheet = Image.new("RGB", (GAP + per_row * width, 2 * CAPTION + GAP + -(-len(panels) // per_row) * height), "white")
    pen = ImageDraw.Draw(sheet, "RGBA")
    pen.text((GAP, GAP), " ".join(title.split()), "black", font)
    for index, (name, tint) in enumerate(zip(NAMES, TINTS.tolist(), strict=True)):
        left, top = GAP + 100 * index, GAP + CAPTION
        pen.rectangle((left, top, left + 16, top + 16), tuple(tint), "grey")
        pen.text((left + 22, top), name, "black", font)
    for index, (panel, picture) in enumerate(zip(panels, pictures, strict=True)):
        left, top = GAP + index % per_row * width, GAP + 2 * CAPTION + index // per_row * height
        pen.text((left, top + 4), panel.caption, "black", font)
        sheet.paste(picture, (left, top + CAPTION))
    return sheet


def _picture(panel: Panel, image_processor: BaseImageProcessor, size: tuple[int, int]) -> Image.Image:
    """The tiles, and beside them the overview at half their size."""
    pixels, grid = panel.view.tiles.float().cpu(), panel.view.grid
    if (settings := image_processor.to_dict()).get("do_normalize"):
        spread, mean = (torch.tensor(settings[name]).view(-1, 1, 1) for name in ("image_std", "image_mean"))
        pixels = pixels * spread + mean
    if grid == OVERVIEW_ALONE:
        return _tinted(pixels[0], panel.fates[0], (1, 1), size)
    half = size[0] // 2, size[1] // 2
    picture = Image.new("RGB", (size[0] + GAP + half[0], size[1]), "white")
    picture.paste(_tinted(joined(pixels[:-1], grid), joined(panel.fates[:-1, None], grid)[0], grid, size))
    picture.paste(_tinted(pixels[-1], panel.fates[-1], (1, 1), half), (size[0] + GAP, 0))
    return picture


def _tinted(pixels: Tensor, fates: Tensor, grid: Grid, size: tuple[int, int]) -> Image.Image:
    image = Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())
    tints = Image.fromarray(TINTS[fates.numpy()]).resize(size, Image.Resampling.NEAREST)
    image = Image.alpha_composite(image.resize(size, Image.Resampling.LANCZOS).convert("RGBA"), tints).convert("RGB")
    pen, (width, height) = ImageDraw.Draw(image), size
    for row, column in np.ndindex(grid):
        left, top = column * width / grid[1], row * height / grid[0]
        pen.rectangle((left, top, (column + 1) * width / grid[1] - 1, (row + 1) * height / grid[0] - 1), outline=LINE)
    return image
