"""The flags that raise the limits on input."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from PIL import Image

from ..processors.input_limits import DEFAULT_LIMITS, Limits
from .options import positive_integer

MEANINGS = {
    "image_pixels": "of an image or a frame",
    "prompt_tokens": "with the media's",
    "images": "in one request, with its clips and videos",
    "audio_seconds": "of a clip",
    "video_seconds": "of a video",
}


def add_limit_flags(parser: ArgumentParser, *names: str) -> None:
    """Those that are named, or all."""
    group = parser.add_argument_group("limits", "Larger input is refused.")
    defaults = asdict(DEFAULT_LIMITS) | {"image_pixels": Image.MAX_IMAGE_PIXELS, "prompt_tokens": "the model's"}
    for name in names or MEANINGS:
        meaning = f"{MEANINGS[name]} (default: {defaults[name]})"
        group.add_argument(f"--max-{name.replace('_', '-')}", type=positive_integer, metavar="N", help=meaning)


def chosen_limits(arguments: Namespace) -> Limits:
    given = {name: getattr(arguments, f"max_{name}", None) for name in asdict(DEFAULT_LIMITS)}
    return Limits(**{name: value for name, value in given.items() if value is not None})


@contextmanager
def pixel_limit(arguments: Namespace) -> Iterator[None]:
    """Pillow takes this limit only as a setting of its own, which also holds within the processors."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = arguments.max_image_pixels or before
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
