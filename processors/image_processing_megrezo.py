"""Megrez-O's slicing of images, which is that of MiniCPM-V 2.6."""

from math import ceil, log, sqrt
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature

from ..utils.checks import positive
from .call_arguments import Images, image_list, read_images

Size = tuple[int, int]  # width and height; or columns and rows


class MegrezOImageProcessor(BaseImageProcessor):
    """Cuts an image into pieces: a thumbnail of the whole, and for a large image a grid of slices.

    Args:
        max_slice_nums: The most slices per image. With 1, or without `slice_mode`, images are not sliced.
        scale_resolution: Each piece has about the area of a square of this edge.
        image_feature_size: The number of visual tokens per piece.
        use_image_id: Write each image's number before it, between `im_id_start` and `im_id_end`.
        im_start: This and the following are the marker tokens. `unk` is the placeholder token.
    """

    model_input_names = ["pixel_values", "tgt_sizes", "image_sizes"]

    def __init__(
        self,
        max_slice_nums: int = 9,
        scale_resolution: int = 448,
        patch_size: int = 14,
        image_feature_size: int = 64,
        slice_mode: bool = True,
        use_image_id: bool = False,
        im_start: str = "<image>",
        im_end: str = "</image>",
        slice_start: str = "<slice>",
        slice_end: str = "</slice>",
        im_id_start: str = "<image_id>",
        im_id_end: str = "</image_id>",
        unk: str = "<|unk|>",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_slice_nums = positive("max_slice_nums", max_slice_nums, 9)
        self.scale_resolution = positive("scale_resolution", scale_resolution, 448)
        self.patch_size = positive("patch_size", patch_size, 14)
        self.image_feature_size = positive("image_feature_size", image_feature_size, 64)
        self.slice_mode, self.use_image_id, self.unk = slice_mode, use_image_id, unk
        self.im_start, self.im_end, self.slice_start, self.slice_end = im_start, im_end, slice_start, slice_end
        self.im_id_start, self.im_id_end = im_id_start, im_id_end

    def preprocess(
        self,
        images: Images,
        do_pad: bool = True,
        max_slice_nums: int | None = None,
        return_tensors: str | None = None,
        allow_urls: bool = False,
    ) -> BatchFeature:
        """`pixel_values`, `tgt_sizes` and `image_sizes`, each in an outer list with an entry for each sample.

        `images` is one image, one sample's list, or a list of such lists. A piece is a strip (3, patch, patch *
        patches) of values from 0 to 255. Strips are never padded here, whatever `do_pad` says.
        """
        given = image_list(images)
        groups = [*map(image_list, given)] if any(isinstance(part, list | tuple) for part in given) else [given]
        convert = torch.from_numpy if return_tensors == "pt" else np.asarray
        read = iter(read_images(groups, allow_urls))
        outputs: dict[str, list[object]] = {name: [] for name in self.model_input_names}
        for group in ([next(read) for _ in group] for group in groups):
            pieces = [piece for image in group for piece in self._pieces(image, max_slice_nums)]
            sizes = np.array([piece.shape[:2] for piece in pieces], np.int64).reshape(-1, 2)
            outputs["pixel_values"].append([convert(self._strip(piece)) for piece in pieces])
            outputs["tgt_sizes"].append(convert(sizes // self.patch_size))
            outputs["image_sizes"].append([image.size for image in group])
        return BatchFeature(outputs)

    def get_sliced_grid(self, image_size: Size, max_slice_nums: int | None = None) -> Size | None:
        """The columns and rows of slices that come nearest to the image's shape. None if it is not sliced."""
        width, height = map(int, image_size)
        most = positive("max_slice_nums", max_slice_nums, self.max_slice_nums)
        ideal = min(ceil(width * height / self.scale_resolution**2), most)
        if ideal <= 1 or not self.slice_mode:
            return None
        counts = range(max(ideal - 1, 2), min(ideal + 1, most) + 1)
        grids = [(part, count // part) for count in counts for part in range(1, count + 1) if count % part == 0]
        return min(grids, key=lambda grid: abs(log(width / height) - log(grid[0] / grid[1])))

    def get_slice_image_placeholder(
        self, image_size: Size, image_idx: int = 0, max_slice_nums: int | None = None, use_image_id: bool | None = None
    ) -> str:
        """An image's text in the prompt: markers, and one placeholder per visual token."""
        columns, rows = self.get_sliced_grid(image_size, max_slice_nums) or (0, 0)
        fillers = self.unk * self.image_feature_size
        is_numbered = self.use_image_id if use_image_id is None else use_image_id
        number = f"{self.im_id_start}{image_idx}{self.im_id_end}" if is_numbered else ""
        slices = "\n".join([f"{self.slice_start}{fillers}{self.slice_end}" * columns] * rows)
        return f"{number}{self.im_start}{fillers}{self.im_end}{slices}"

    def _pieces(self, image: Image.Image, max_slice_nums: int | None) -> list[np.ndarray]:
        """The whole image, then its slices row by row, each as (height, width, 3)."""
        whole = np.asarray(image.resize(self._fitted(*image.size), Image.Resampling.BICUBIC))
        if (grid := self.get_sliced_grid(image.size, max_slice_nums)) is None:
            return [whole]
        columns, rows = grid
        width, height = self._fitted(_snapped(image.width, columns) / columns, _snapped(image.height, rows) / rows)
        large = np.asarray(image.resize((width * columns, height * rows), Image.Resampling.BICUBIC))
        return [whole, *rearrange(large, "(rows y) (columns x) rgb -> (rows columns) y x rgb", y=height, x=width)]

    def _fitted(self, width: float, height: float) -> Size:
        new_height = int(self.scale_resolution / sqrt(width / height))
        return _snapped(int(new_height * (width / height)), self.patch_size), _snapped(new_height, self.patch_size)

    def _strip(self, piece: np.ndarray) -> np.ndarray:
        edge = self.patch_size
        strip = rearrange(piece, "(rows y) (columns x) rgb -> rgb y (rows columns x)", y=edge, x=edge)
        return np.ascontiguousarray(strip, np.float32)


def _snapped(length: int, multiple: int) -> int:
    return max(multiple, multiple * round(length / multiple))
