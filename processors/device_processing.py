"""Image processors that send uint8 pixels to an accelerator, and resize, tile and normalise them there.

A stock processor's own code still chooses every size. Only the steps that touch pixels are replaced.
"""

from copy import copy
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, ProcessorMixin
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import get_resize_output_image_size
from transformers.image_utils import ChannelDimension, SizeDict

from .resampling import FILTERS, resampled


class DeviceSteps(PilBackend):
    """Goes between a stock processor and its base. Images are tensors (channels, height, width)."""

    _device: torch.device

    def process_image(self, *args: Any, **kwargs: Any) -> Any:
        channels_last = np.moveaxis(super().process_image(*args, **kwargs), 0, -1)
        return torch.from_numpy(np.require(channels_last, requirements=["C", "W"])).to(self._device).movedim(-1, 0)

    def resize(self, image: Any, size: SizeDict, resample: Any = None, *args: Any, **kwargs: Any) -> Any:
        if size.shortest_edge:
            shape = np.broadcast_to(0, image.shape)
            height, width = get_resize_output_image_size(shape, size.shortest_edge, False, None, ChannelDimension.FIRST)
            return resampled(image, height, width, resample)
        return resampled(image, size["height"], size["width"], resample)

    def center_crop(self, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
        rows, columns = image.shape[1] - size["height"], image.shape[2] - size["width"]
        return torch.nn.functional.pad(image, (-(columns // 2), columns // 2 - columns, -(rows // 2), rows // 2 - rows))

    def rescale(self, image: Any, scale: float, *args: Any, **kwargs: Any) -> Any:
        return image.float() * scale

    def normalize(self, image: Any, mean: Any, std: Any, *args: Any, **kwargs: Any) -> Any:
        mean, std = (image.new_tensor(one, dtype=torch.float32).view(-1, 1, 1) for one in (mean, std))
        return (image - mean) / std

    def levels(self, images: Tensor, options: dict[str, Any]) -> Tensor:
        images = self.rescale(images, options["rescale_factor"] if options["do_rescale"] else 1)
        return (
            self.normalize(images, options["image_mean"], options["image_std"]) if options["do_normalize"] else images
        )


class DeviceTiles:
    """Goes before Idefics3's processor, whose tiles all have one size."""

    def _preprocess(self: Any, images: list[list[Tensor]], **options: Any) -> BatchFeature:
        only_cutting = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": None}
        outputs = super()._preprocess(images, **options | only_cutting)  # type: ignore[misc]
        rows = [self.levels(torch.stack(row), options) if row else None for row in outputs["pixel_values"]]
        nothing = next(row for row in rows if row is not None)[:0]
        pixels = pad_sequence([nothing if row is None else row for row in rows], batch_first=True)
        counts = pixels.new_tensor([0 if row is None else len(row) for row in rows])
        is_real = torch.arange(pixels.shape[1], device=pixels.device) < counts[:, None]
        outputs["pixel_values"] = pixels
        outputs["pixel_attention_mask"] = is_real.long()[..., None, None].expand(-1, -1, *pixels.shape[3:])
        return outputs


class DevicePatches:
    """Goes before Qwen-VL's processor, which lists the patches token by token and repeats each for a pair of frames."""

    def _preprocess(self: Any, images: list[Tensor], **options: Any) -> BatchFeature:
        patch, merge, patches, grids = options["patch_size"], options["merge_size"], [], []
        for given in images:
            image = self.levels(self.resize(given, options["size"], options["resample"], patch * merge), options)
            cells = image.unflatten(2, (-1, merge, patch)).unflatten(1, (-1, merge, patch)).permute(1, 4, 2, 5, 0, 3, 6)
            frames = cells.flatten(0, 3)[:, :, None].expand(-1, -1, options["temporal_patch_size"], -1, -1)
            patches.append(frames.flatten(1))
            grids.append([1, image.shape[1] // patch, image.shape[2] // patch])
        return BatchFeature({"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids, device="cpu")})


BEFORE_STOCK: dict[str, tuple[type, ...]] = {
    "CLIPImageProcessorPil": (),
    "SiglipImageProcessorPil": (),
    "Idefics3ImageProcessorPil": (DeviceTiles,),
    "SmolVLMImageProcessorPil": (DeviceTiles,),
    "Qwen2VLImageProcessorPil": (DevicePatches,),
}


def on_device(processor: ProcessorMixin, device: torch.device) -> ProcessorMixin:
    """A second processor that makes its pixels on `device`. Where none is known to be equal, `processor` itself."""
    stock: Any = getattr(processor, "image_processor", None)
    if getattr(stock, "backend", None) == "torchvision":
        own: Any = copy(stock)
        own.device = device
    elif type(stock).__name__ in BEFORE_STOCK and _has_usual_steps(stock):
        kind: type = type(stock)
        own = object.__new__(_device_class(kind))
        vars(own).update(vars(stock), _device=device)
    else:
        return processor
    twin = object.__new__(type(processor))
    vars(twin).update(vars(processor), image_processor=own)
    return twin


def _has_usual_steps(stock: Any) -> bool:
    sizes = {name for name, value in dict(stock.size).items() if value}
    if BEFORE_STOCK[type(stock).__name__]:
        return stock.resample in FILTERS and bool(stock.do_resize)
    return stock.resample in FILTERS and not stock.do_pad and sizes in ({"shortest_edge"}, {"height", "width"})


@cache
def _device_class(stock: type) -> type:
    return type(stock.__name__, (*BEFORE_STOCK[stock.__name__], stock, DeviceSteps), {"__module__": __name__})
