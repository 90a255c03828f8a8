"""Reading an image as a person sees it: upright, in RGB, with transparency laid on white."""

import os
import warnings
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from .media_sources import open_source, source_name

ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | torch.Tensor

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm"),
}
CHANNELS = (1, 2, 3, 4)  # grey and RGB, each without and with alpha
WHITES = (1, 255, 65535)


def read_image(path: ImageSource, *, allow_urls: bool = False) -> Image.Image:
    """Decode a whole image. The argument is not changed; an upright RGB image of Pillow's is returned as it is.

    Args:
        path: A file's path, its bytes, a binary file object, a `data:` URI, a PIL image, or an array or tensor.
        allow_urls: Also take an http or https address, and fetch it.

    Raises:
        ValueError: If that cannot be done, or the image has over `PIL.Image.MAX_IMAGE_PIXELS`. It names the source.
    """
    if isinstance(path, np.ndarray | torch.Tensor):
        return _to_rgb(_from_array(path))
    if isinstance(path, Image.Image):
        return _decoded(path, getattr(path, "filename", None) or "given as a PIL image")
    with open_source(path, "image", allow_urls) as file:
        return _decoded(file, source_name(path))


def _decoded(source: Image.Image | BinaryIO, name: str) -> Image.Image:
    try:
        image = source if isinstance(source, Image.Image) else _opened(source)
        if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:  # known from the header
            raise Image.DecompressionBombError
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return _to_rgb(ImageOps.exif_transpose(image) if is_turned else image)
    except UnidentifiedImageError as error:
        raise ValueError(f"The file {name} is not an image that Pillow reads. Save it as PNG or JPEG.") from error
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise ValueError(
            f"The image {name} has over {Image.MAX_IMAGE_PIXELS} pixels. "
            "Scale it down first, or raise the limit with --max-image-pixels (in Python, PIL.Image.MAX_IMAGE_PIXELS)."
        ) from error
    except (AssertionError, AttributeError) as error:  # how Pillow finds a closed file
        raise ValueError(f"The image {name} was closed before it was read. Open it again.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"The image {name} is damaged ({error}). Save or copy it again.") from error


def _opened(file: BinaryIO) -> Image.Image:
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        return Image.open(file)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        grey = _to_bytes(np.nan_to_num(values).clip(min=0), (65535,) if image.mode.startswith("I;16") else WHITES)
        image = Image.fromarray(np.where(values == image.info.get("transparency"), np.uint8(255), grey))
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_bytes(values: np.ndarray, whites: tuple[int, ...]) -> np.ndarray:
    """White is the first of `whites` that no value passes by more than rounding would, or else the largest value."""
    largest = float(values.max())
    white = next((level for level in whites if largest <= level * 1.001), largest)
    return (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def _from_array(array: Any) -> Image.Image:
    values = _channels_last(array)
    if values.dtype.kind not in "buif":
        raise ValueError(f"An image array must hold numbers; got {values.dtype}.")
    if values.dtype != np.uint8:
        if not np.isfinite(values).all() or values.min() < 0:
            raise ValueError(
                f"An image array has values from {values.min()} to {values.max()}. "
                "Give pixels from 0 to 1 or from 0 to 255, not normalised ones."
            )
        whites = WHITES if values.dtype.kind in "bf" else WHITES[1:]
        values = _to_bytes(values, (65535,) if values.dtype.str[1:] == "u2" else whites)
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _channels_last(array: Any) -> np.ndarray:
    """Where both would fit, a tensor's channels come first and an array's last, as is usual for each."""
    values, axes = array, (2, 0)
    if isinstance(array, torch.Tensor):
        values, axes = (array.float() if array.is_floating_point() else array).numpy(force=True), (0, 2)
    if values.size and values.ndim == 2:
        return values[..., None]
    if values.size and values.ndim == 3:
        for counts in ((3,), CHANNELS):
            for axis in axes:
                if values.shape[axis] in counts:
                    return np.moveaxis(values, axis, 2)
    raise ValueError(
        f"An image array must be (height, width), with 1 to 4 channels before or after; got {tuple(values.shape)}."
    )
