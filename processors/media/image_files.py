"""Opening an image file with Pillow, and finding its pages. No pixels are decoded here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from ...utils.checks import InputError

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm"),
}
SMALLER_COPY, MASK = 1, 4  # bits of a TIFF's NewSubfileType
OLD_SMALLER_COPY = 2  # its SubfileType
RAISING_PIXELS = "raise the limit with --max-image-pixels (in Python, PIL.Image.MAX_IMAGE_PIXELS)."


class NotAnImage(InputError):
    """Pillow knows no such format."""


@contextmanager
def named_faults(name: str) -> Iterator[None]:
    """Turn the many errors that Pillow's plugins raise into an `InputError` that names the image."""
    try:
        yield
    except (MemoryError, UnidentifiedImageError):
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise InputError(
            f"The image {name} has over {Image.MAX_IMAGE_PIXELS} pixels. Scale it down first, or {RAISING_PIXELS}"
        ) from error
    except (AssertionError, AttributeError) as error:  # how Pillow finds a closed file
        raise InputError(f"The image {name} was closed before it was read. Open it again.") from error
    except Exception as error:
        raise InputError(f"The image {name} is damaged ({error}). Save or copy it again.") from error


def open_image(file: BinaryIO, name: str) -> Image.Image:
    remedy = "Save it as PNG or JPEG."
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        remedy += " A HEIC photo needs its decoder: pip install pillow-heif"
    else:
        register_heif_opener()
    try:
        with named_faults(name), warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            return Image.open(file)
    except UnidentifiedImageError as error:
        raise NotAnImage(f"The file {name} is not an image that Pillow reads. {remedy}") from error


def page_frames(image: Image.Image) -> list[int]:
    """A TIFF's frames, without thumbnails and masks. Other files have one page, be they animated or stereoscopic."""
    if not isinstance(image, TiffImageFile):
        return [image.tell()]
    frames: list[int] = []
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            break
        except Exception:  # it counts, and is reported when it is read
            if image.tell() != frame:
                return [*frames, frame]
        kind = image.tag_v2.get(Tag.NewSubfileType)
        is_extra = isinstance(kind, int) and kind & (SMALLER_COPY | MASK)
        frames += [] if is_extra or image.tag_v2.get(Tag.SubfileType) == OLD_SMALLER_COPY else [frame]
    return frames or [0]


def seek_page(image: Image.Image, frame: int, name: str) -> None:
    if isinstance(image, TiffImageFile):
        with named_faults(name):
            image.seek(0)  # after a seek that failed, Pillow takes itself to be there
            image.seek(frame)
        if not isinstance(image.info.get("xmp", b""), bytes):  # stored as text or numbers, it fails Pillow's decoding
            del image.info["xmp"]
