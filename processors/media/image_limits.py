"""Rejecting oversized images from their headers, before they are decoded."""

from collections.abc import Iterable
from contextlib import suppress

from PIL import Image
from transformers import ProcessorMixin

from ...utils.checks import InputError
from .image_files import RAISING_PIXELS
from .image_reading import ImageSource, header_size
from .input_limits import IMAGES_OF_PIXELS, Limits

QUICKLY_READ = 20_000_000  # pixels. Below this the prompt is built, so that an error can give its exact length
MOST_ASPECT = 10_000  # the ratio of an image's sides
MOST_ENLARGED = 16_000_000  # pixels that a processor may make of a thin image


def require_few_pixels(images: Iterable[ImageSource]) -> list[tuple[int, int]]:
    """The sizes that the headers give."""
    _require_small(sizes := _header_sizes(images))
    return sizes


def _header_sizes(images: Iterable[ImageSource]) -> list[tuple[int, int]]:
    """An image that cannot be read is left for `read_image` to report."""
    sizes: list[tuple[int, int]] = []
    for image in images:
        with suppress(InputError):
            sizes += filter(None, [header_size(image)])
    return sizes


def _require_small(sizes: list[tuple[int, int]]) -> None:
    most, pixels = IMAGES_OF_PIXELS * (Image.MAX_IMAGE_PIXELS or 0), _pixels(sizes)
    if 0 < most < pixels and len(sizes) > 1:
        raise InputError(
            f"The {len(sizes)} images have {pixels} pixels, and the limit for all together is {most}. "
            f"Give fewer or smaller ones, or {RAISING_PIXELS}"
        )


def require_fitting_images(
    processor: ProcessorMixin,
    images: Iterable[ImageSource],
    limits: Limits,
    context: int,
    max_pixels: int | None = None,
    **options: object,
) -> None:
    """Check one prompt's images against the pixel limit, `limits` and `context`.

    Args:
        max_pixels: To which they will be scaled down.
        **options: The processor's.
    """
    sizes = _header_sizes(images)
    for size in sizes:
        _require_compact(processor, *size)
    if not is_quickly_read(sizes):
        scaled = [size_within(*size, max_pixels) for size in sizes]
        limits.check_tokens(least_tokens(processor, scaled, **options), context, "By its images alone, the prompt")
    _require_small(sizes)


def size_within(width: int, height: int, max_pixels: int | None) -> tuple[int, int]:
    """The largest size of about this shape that has at most so many pixels."""
    if max_pixels is None or width * height <= max_pixels:
        return width, height
    scale = (max_pixels / (width * height)) ** 0.5
    return min(max_pixels, max(1, int(width * scale))), min(max_pixels, max(1, int(height * scale)))


def _require_compact(processor: ProcessorMixin, width: int, height: int) -> None:
    """LLaVA-1.5's processor scales the shorter side up before it crops, and so makes a thin image huge."""
    images, most = processor.image_processor, MOST_ASPECT
    size = dict(getattr(images, "size", None) or {})
    if size.get("shortest_edge") and not size.get("longest_edge") and not hasattr(images, "image_grid_pinpoints"):
        most = min(most, MOST_ENLARGED // size["shortest_edge"] ** 2)
    if max(width, height) > most * min(width, height) > 0:
        raise InputError(
            f"An image of {width} x {height} pixels is too thin: for this model, one side may be {most} times the "
            "other. Crop or pad it."
        )


def is_quickly_read(sizes: list[tuple[int, int]]) -> bool:
    return _pixels(sizes) <= QUICKLY_READ


def least_tokens(processor: ProcessorMixin, sizes: list[tuple[int, int]], **options: object) -> int:
    """A lower bound on the tokens of one prompt with images of these (width, height) sizes."""
    if hasattr(processor, "vision_aspect_ratio") and len(sizes) > 1:  # OneVision tiles only single-image prompts
        return len(sizes) * getattr(processor, "num_image_tokens", 0)
    if not hasattr(processor, "_get_num_multimodal_tokens"):
        return 0
    counts = processor._get_num_multimodal_tokens(image_sizes=[size[::-1] for size in sizes], **options)
    return sum(counts["num_image_tokens"])


def _pixels(sizes: list[tuple[int, int]]) -> int:
    return sum(width * height for width, height in sizes)
