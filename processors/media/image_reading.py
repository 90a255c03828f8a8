"""Decoding an image as a viewer shows it: upright, with square pixels, in RGB, composited on white."""

import re
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from ...utils.checks import InputError
from .image_files import named_faults, open_image, page_frames, seek_page
from .image_levels import channels_last, from_array, to_bytes, to_rgb
from .media_sources import FileSource, is_read_once, open_source, source_name

ImageSource = FileSource | Image.Image | np.ndarray | torch.Tensor

TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
METADATA = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # each can hold an orientation
MOST_STRETCH = 5  # resolutions that differ more are taken for bad metadata
JPEG_END = b"\xff\xd9"
JPEG_FILLER = b"".join(bytes(range(1, 255)) + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))


def read_image(path: ImageSource, *, allow_urls: bool = False) -> Image.Image:
    """Decode a whole image. The argument is not changed; an upright RGB image of Pillow's is returned as it is.

    Args:
        path: A file's path, its bytes, a binary file object, a `data:` URI, a PIL image, or an array or tensor.
        allow_urls: Also take an http or https address, and fetch it.

    Raises:
        InputError: If that cannot be done, or the image has over `PIL.Image.MAX_IMAGE_PIXELS`. It names the source.
    """
    if isinstance(path, np.ndarray | torch.Tensor):
        return to_rgb(from_array(path))
    if isinstance(path, Image.Image):
        return as_shown(path, getattr(path, "filename", None) or "given as a PIL image")
    with open_source(path, "image", allow_urls) as file:
        name = source_name(path)
        image, pages = _first_page(file, name)
        if pages > 1:
            raise InputError(f"The image {name} has {pages} pages. Give each as an image, or ask about the file alone.")
        return _without_metadata(as_shown(image, name))


def header_size(source: ImageSource) -> tuple[int, int] | None:
    """The width and height that `read_image` would give, or None for a URL or a pipe. Nothing is decoded."""
    if isinstance(source, np.ndarray | torch.Tensor):
        height, width, _ = channels_last(source).shape
        return width, height
    if isinstance(source, Image.Image):
        return _upright_size(source)
    if is_read_once(source):
        return None
    with open_source(source, "image", allow_urls=False) as file:
        return _upright_size(_first_page(file, source_name(source))[0])


def as_shown(image: Image.Image, name: str) -> Image.Image:
    """The current frame, upright, with square pixels and in RGB."""
    with named_faults(name):
        size = _square_size(image)
        if Image.MAX_IMAGE_PIXELS and size[0] * size[1] > Image.MAX_IMAGE_PIXELS:  # known from the header
            raise Image.DecompressionBombError
        if not image.width or not image.height:
            raise InputError("it has no pixels")
        is_stretched, shown = size != image.size, _colours(image)
        shown = shown.resize(size, Image.Resampling.BICUBIC) if is_stretched else shown
        shown = shown if (turn := _orientation(image)) is None else shown.transpose(turn)
        return image if shown is image else _without_metadata(shown)


def _first_page(file: BinaryIO, name: str) -> tuple[Image.Image, int]:
    image = open_image(file, name)
    frames = page_frames(image)
    seek_page(image, frames[0], name)
    return image, len(frames)


def _without_metadata(image: Image.Image) -> Image.Image:
    """Otherwise a stock processor would rotate it again, or fail on malformed metadata."""
    image.info = {key: value for key, value in image.info.items() if key not in METADATA}
    return image


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also rewrites all other tags, and fails on malformed ones."""
    with suppress(Exception):  # a viewer shows the pixels whatever the metadata hold
        return TURNS.get(image.getexif().get(Tag.Orientation, 1))
    return None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = _square_size(image)
    if isinstance(image, TiffImageFile) or image.info.keys().isdisjoint(METADATA):  # a PNG would be decoded to find it
        return width, height
    is_sideways = _orientation(image) in [TURNS[orientation] for orientation in range(5, 9)]
    return (height, width) if is_sideways else (width, height)


def _square_size(image: Image.Image) -> tuple[int, int]:
    """The size with square pixels. Viewers apply unequal resolutions only to TIFFs and bilevel images (faxes)."""
    dots = image.info.get("dpi") if image.mode == "1" else None
    if isinstance(image, TiffImageFile):
        dots = image.tag_v2.get(Tag.XResolution), image.tag_v2.get(Tag.YResolution)
        dots = dots if image.width == image.tag_v2.get(Tag.ImageWidth) else dots[::-1]  # Pillow turns a TIFF itself
    with suppress(TypeError, ValueError, ZeroDivisionError):
        ratio = float(dots[0]) / float(dots[1]) if dots else 1
        if 1 / MOST_STRETCH <= ratio <= MOST_STRETCH:
            return round(image.width * max(1, 1 / ratio)), round(image.height * max(1, ratio))
    return image.size


def _colours(image: Image.Image) -> Image.Image:
    is_deep = any(re.search(r";16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ()))
    colours = to_rgb(_loaded(image))
    if image.mode == "RGB" and is_deep and np.asarray(colours).max() < 64:  # Pillow gives the upper 8 of 16 bits
        return Image.fromarray(to_bytes(np.asarray(colours) * np.uint16(256)))
    is_negative = isinstance(image, TiffImageFile) and image.tag_v2.get(Tag.PhotometricInterpretation) == 0
    return ImageOps.invert(colours) if is_negative and image.mode[0] in "IF" else colours  # Pillow inverts the others


def _loaded(image: Image.Image) -> Image.Image:
    """Accept a JPEG that lacks only its end marker: then filler before that marker changes no pixel."""
    try:
        image.load()
    except OSError:
        if not isinstance(image, JpegImageFile) or image.fp is None:
            raise
        image.fp.seek(0)
        content = image.fp.read().removesuffix(JPEG_END[:1])
        ended, filled = (Image.open(BytesIO(content + filler + JPEG_END)) for filler in (b"", JPEG_FILLER))
        if ended.tobytes() != filled.tobytes():
            raise
        return ended
    return image
