"""The stock processor of Idefics3 or SmolVLM2, made to choose each image's grid before it cuts any tile."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save
from transformers.image_utils import make_nested_list_of_images
from transformers.utils import PROCESSOR_NAME

from ..utils.checks import InputError
from ..utils.flat_code import write_flat_code
from .grid_choice import (
    LINE_STEP,
    OVERVIEW_ALONE,
    Grid,
    GridChoice,
    GridSettings,
    background_share,
    choose_grid,
    pack_choices,
    step_spectrum,
)
from .processing_stock import StockProcessor

USUAL_STEPS = ("do_resize", "do_image_splitting", "do_rescale", "do_normalize", "do_pad")
OPTIONS = (*USUAL_STEPS, "size", "max_image_size", "resample", "rescale_factor", "image_std")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
LANCZOS, NEAREST = Image.Resampling.LANCZOS, Image.Resampling.NEAREST


class FewerTiles(NamedTuple):
    choice: GridChoice
    stock_grid: Grid


class ChoosesTiles(ProcessorMixin):
    """Goes before a stock processor. That cuts the images that need all their tiles, or are no opaque PIL images.

    Attributes:
        tower: The settings to choose by. With None, the outputs are the stock processor's.
        tile_size: The vision encoder's input size.
        keeps_prompt: Write the stock prompt. The model skips its surplus, and its report counts that as saved.
    """

    tower: GridSettings | None
    tile_size: int
    keeps_prompt: bool

    def _process_images(self, images: Any, **kwargs: Any) -> tuple[BatchFeature, list[str]]:
        rows: Any = make_nested_list_of_images(images)
        options = {name: getattr(self.image_processor, name) for name in OPTIONS}
        options |= {name: kwargs[name] for name in OPTIONS if kwargs.get(name) is not None}
        chosen = [[self._choose(image, options) for image in row] for row in rows]
        if self.tower is None or not any(map(any, chosen)):
            return super()._process_images(images, **kwargs)
        cut = [[self._cut(*pair, kwargs) for pair in zip(*row, strict=True)] for row in zip(rows, chosen, strict=True)]
        names = "pixel_values", "pixel_attention_mask"
        data = {name: _padded([[own[name][0] for own, _ in row] for row in cut]) for name in names}
        data["tile_grids"] = pack_choices([[one and one.choice for one in row] for row in chosen], self.tower)
        return BatchFeature(data), [text for row in cut for _, text in row]

    def _choose(self, image: object, options: Mapping[str, Any]) -> FewerTiles | None:
        is_usual = all(options[name] for name in USUAL_STEPS) and options["resample"] == LANCZOS
        if self.tower is None or not is_usual or options["max_image_size"]["longest_edge"] != self.tile_size:
            return None
        if not isinstance(image, Image.Image) or image.mode not in ("RGB", "L") or "transparency" in image.info:
            return None
        sizes = {name: options[name] for name in ("size", "max_image_size", "do_image_splitting")}
        _, rows, columns = self.image_processor.get_number_of_image_patches(image.height, image.width, sizes)
        if (grid := (rows, columns)) == OVERVIEW_ALONE:
            return None
        overview = image.resize((self.tile_size,) * 2, LANCZOS, reducing_gap=2).convert("RGB")
        pixels = np.array(overview, np.float32) * (options["rescale_factor"] / np.float32(options["image_std"]))
        background = float(background_share(torch.from_numpy(pixels).permute(2, 0, 1)[None]))
        spectra = _edge_spectra(image, rows * self.tile_size, columns * self.tile_size)
        choice = choose_grid(spectra, background, grid, self.tile_size, self.tower)
        return None if choice.grid == grid else FewerTiles(choice, grid)

    def _cut(self, image: Any, fewer: FewerTiles | None, options: Mapping[str, object]) -> tuple[BatchFeature, str]:
        """One image's tiles, and its part of the prompt."""
        options = {**options, "return_tensors": "pt"}
        if fewer is not None:
            rows, columns = (max(count, 1) * self.tile_size for count in fewer.choice.grid)
            image, options["do_resize"] = image.resize((columns, rows), LANCZOS), False
        tiles, (text,) = super()._process_images([image], **options)
        if fewer is not None and self.keeps_prompt:
            text = self.replace_image_token({"rows": [fewer.stock_grid[:1]], "cols": [fewer.stock_grid[1:]]}, 0)
        return tiles, text

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> list[str]:
        """The folder's `AutoProcessor` chooses as this one does."""
        if push_to_hub:
            raise InputError("To upload this processor with its code, call its push_to_hub.")
        stock = _as_class(self, type(self).__bases__[1])
        saved, folder = stock.save_pretrained(save_directory, **kwargs), Path(save_directory)
        if __name__.startswith("leanvlm."):
            write_flat_code(__name__, folder)
        else:  # it is remote code, and flat already
            custom_object_save(TiledProcessor, folder)
        values = json.loads((folder / PROCESSOR_NAME).read_text(encoding="utf-8"))
        values["auto_map"] = {"AutoProcessor": "processing_idefics3.TiledProcessor"}
        tower = self.tower and asdict(self.tower) | {"in_processor": True}
        values["tile_choice"] = {"tower": tower, "tile_size": self.tile_size}
        (folder / PROCESSOR_NAME).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return saved

    def __reduce__(self) -> tuple[Callable[..., ProcessorMixin], tuple[object, ...]]:
        """pickle cannot find a class that was made at run time."""
        stock = _as_class(self, type(self).__bases__[1])
        return choosing_tiles, (stock, self.tower, self.tile_size, self.keeps_prompt)


def _edge_spectra(image: Image.Image, height: int, width: int) -> list[Tensor]:
    """`edge_spectra` of the image at this size. Only the lines that it reads are scaled."""
    down = image.resize((width // LINE_STEP, image.height), NEAREST).transpose(Image.Transpose.TRANSPOSE)
    across = image.resize((image.width, height // LINE_STEP), NEAREST)
    spectra = []
    for lines, length in ((down, height), (across, width)):
        grey = Image.fromarray(np.atleast_3d(np.asarray(lines)).mean(2, np.float32)).resize(
            (length, lines.height), LANCZOS
        )
        spectra.append(step_spectrum(torch.from_numpy(np.array(grey))))
    return spectra


def _padded(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each image's tiles, (rows, tiles, ...). As in the stock processor, zeros fill the shorter rows."""
    nothing = next(tiles for row in rows for tiles in row)[:0]
    return pad_sequence([torch.cat([nothing, *row]) for row in rows], batch_first=True)


@cache
def _choosing_class(stock: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """It has the stock name, under which it is saved."""
    return type(stock.__name__, (ChoosesTiles, stock), {"__module__": __name__})


def _as_class(processor: ProcessorMixin, kind: type[ProcessorMixin]) -> ProcessorMixin:
    twin = object.__new__(kind)
    vars(twin).update(vars(processor))
    return twin


def choosing_tiles(
    processor: ProcessorMixin, tower: GridSettings | None, tile_size: int, keeps_prompt: bool = False
) -> ProcessorMixin:
    """A second processor on the same tokenizer and image processor. The arguments are `ChoosesTiles`' attributes."""
    kind: type = type(processor)
    twin = _as_class(processor, kind if isinstance(processor, ChoosesTiles) else _choosing_class(kind))
    vars(twin).update(tower=tower, tile_size=tile_size, keeps_prompt=keeps_prompt)
    return twin


class TiledProcessor(StockProcessor):
    """What `auto_map` names. It follows the settings in config.json, or without those, the ones that it saved."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> ProcessorMixin:
        where = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        config, _ = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **where)
        choice = ProcessorMixin.get_processor_dict(pretrained_model_name_or_path, **where)[0].get("tile_choice", {})
        if "pruning" in config:
            choice = {"tower": config["pruning"].get("tower"), "tile_size": config["vision_config"]["image_size"]}
        processor = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        tower = choice.get("tower") or {}
        if not tower.get("in_processor"):
            return processor
        settings = GridSettings(**{field.name: tower.get(field.name, field.default) for field in fields(GridSettings)})
        return choosing_tiles(processor, settings, choice["tile_size"])
