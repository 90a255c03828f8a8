"""Normalizing a processor's arguments, without changing the caller's objects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

from PIL.Image import Image

from ..utils.checks import InputError, positive
from .media.image_limits import require_few_pixels
from .media.image_reading import ImageSource, read_image

PADDINGS: dict[object, str | None] = {None: None, False: "do_not_pad", True: "max_length"}
PADDINGS |= {name: name for name in ("longest", "max_length", "do_not_pad")}
TRUNCATIONS: dict[object, bool] = dict.fromkeys((None, False, "do_not_truncate"), False)
TRUNCATIONS |= dict.fromkeys((True, "longest_first", "only_first"), True)
DEFAULT_LENGTH = 1024

Item = TypeVar("Item")
Value = TypeVar("Value")
Lister = Callable[[object], list[Any]]  # splits an argument into its images or clips
Images = ImageSource | Sequence[ImageSource | Sequence[ImageSource] | None] | None  # flat, or nested by sample


@dataclass(frozen=True)
class Lengths:
    """Truncation and padding options. Without `padding`, a batch is padded to its longest row."""

    truncation: bool
    padding: str | None
    max_length: int
    multiple: int
    side: str

    @classmethod
    def pop_from(cls, options: dict[str, Any], usual_side: str) -> Self:
        return cls(
            _chosen("truncation", options.pop("truncation", None), TRUNCATIONS),
            _chosen("padding", options.pop("padding", None), PADDINGS),
            positive("max_length", options.pop("max_length", None), DEFAULT_LENGTH),
            positive("pad_to_multiple_of", options.pop("pad_to_multiple_of", None), 1),
            checked_side(options.pop("padding_side", None) or usual_side),
        )

    def width(self, lengths: list[int]) -> int:
        if self.padding == "do_not_pad" and len(set(lengths)) > 1:
            raise InputError(f"The samples have {lengths} tokens, which make no tensor. Pass padding='longest'.")
        width = max(*lengths, self.max_length if self.padding == "max_length" else 0)
        return width if self.padding == "do_not_pad" else width + -width % self.multiple


def checked_side(side: str) -> str:
    return _chosen("padding_side", side, {"left": "left", "right": "right"})


def _chosen(name: str, value: object, meanings: Mapping[object, Value]) -> Value:
    value = getattr(value, "value", value)  # transformers' strategies are enums
    if value not in [*meanings]:
        raise InputError(f"{name} must be one of {', '.join(map(repr, meanings))}; got {value!r}.")
    return meanings[value]


def flattened(keywords: Mapping[str, Any], refused: Sequence[str]) -> dict[str, Any]:
    """Merge nested kwargs such as `text_kwargs` into the rest. `refused` names unsupported modalities."""
    flat = dict(keywords)
    for name in refused:
        if flat.pop(name, None) is not None:
            raise InputError(f"This model does not read {name}. Leave that out.")
    for name in ("text_kwargs", "images_kwargs", "audio_kwargs", "common_kwargs"):
        flat = dict(flat.pop(name, None) or {}) | flat
    return flat


def as_list(value: object) -> list[Any]:
    return [*value] if isinstance(value, list | tuple) else [value]


def image_list(images: Any) -> list[ImageSource]:
    return [] if images is None else [*images] if getattr(images, "ndim", 0) == 4 else as_list(images)


def media_by_sample(
    media: object, counts: list[int], token: str, listed: Lister = image_list, kind: str = "image"
) -> list[list[Any]]:
    """Group None, one item, a flat list or a list per sample by sample. `counts` are the samples' placeholders."""
    given, items = listed(media), "images" if kind == "image" else "clips"
    # A list or tuple may itself be one item, such as an audio array with its sampling rate.
    nested = (all(item is not part for item in listed(part)) for part in given if isinstance(part, list | tuple))
    if any(part is None for part in given) or any(nested):
        if len(given) != len(counts):
            raise InputError(f"There are {len(counts)} samples and {len(given)} lists of {items}. Give one for each.")
        groups, remark = [*map(listed, given)], ""
    else:
        starts = [0, *accumulate(counts[:-1]), None]  # what is left over counts against the last sample
        groups = [given[start:stop] for start, stop in pairwise(starts)]
        remark = f" (in all, {sum(counts)} tokens and {len(given)} {items})" * (len(counts) > 1)
    for number, (count, group) in enumerate(zip(counts, groups, strict=True)):
        if count != len(group):
            raise InputError(
                f"Sample {number} has {count} {kind} tokens and {len(group)} {items}{remark}. "
                f"Write {token} once for each."
            )
    return groups


def read_each(sources: Sequence[Item], read: Callable[[Item], Value], title: str) -> list[Value]:
    """Apply `read` to each source. An `InputError` is prefixed with `title` and the source's index."""
    items = []
    for index, source in enumerate(sources):
        try:
            items.append(read(source))
        except InputError as error:
            raise InputError(f"{title} {index} (it has {len(sources)}): {error}") from error
    return items


def read_images(groups: list[list[ImageSource]], allow_urls: bool) -> list[Image]:
    """All samples' images in one list."""
    for group in groups:
        require_few_pixels(group)
    read = partial(read_image, allow_urls=allow_urls)
    return [image for number, group in enumerate(groups) for image in read_each(group, read, f"Sample {number}, image")]
