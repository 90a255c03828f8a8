"""Putting the many forms of a processor's arguments into one. Nothing that the caller gave is changed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import index
from typing import Any

from PIL.Image import Image

from .image_limits import require_few_pixels
from .image_reading import read_image

TOKEN_KEYS = ("input_ids", "attention_mask", "assistant_masks", "prompt_mask", "offset_mapping")
PADDINGS = {None: None, False: "do_not_pad", True: "max_length"} | {
    name: name for name in ("longest", "max_length", "do_not_pad")
}
TRUNCATIONS = {
    None: False,
    False: False,
    "do_not_truncate": False,
    True: True,
    "longest_first": True,
    "only_first": True,
}
DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class Lengths:
    """How rows are cut and padded. Without `padding`, a batch is padded to its longest row."""

    truncation: bool
    padding: str | None
    max_length: int
    multiple: int
    side: str

    @classmethod
    def pop_from(cls, options: dict[str, Any], usual_side: str) -> "Lengths":
        return cls(
            _chosen("truncation", options.pop("truncation", None), TRUNCATIONS),
            _chosen("padding", options.pop("padding", None), PADDINGS),
            positive("max_length", options.pop("max_length", None), DEFAULT_LENGTH),
            positive("pad_to_multiple_of", options.pop("pad_to_multiple_of", None), 1),
            checked_side(options.pop("padding_side", None) or usual_side),
        )

    def width(self, lengths: list[int]) -> int:
        if self.padding == "do_not_pad" and len(set(lengths)) > 1:
            raise ValueError(f"The samples have {lengths} tokens, which make no tensor. Pass padding='longest'.")
        width = max(*lengths, self.max_length if self.padding == "max_length" else 0)
        return width if self.padding == "do_not_pad" else width + -width % self.multiple


def checked_side(side: str) -> str:
    return _chosen("padding_side", side, {"left": "left", "right": "right"})


def _chosen(name: str, value: Any, meanings: Mapping[Any, Any]) -> Any:
    value = getattr(value, "value", value)  # transformers' strategies are enums
    if value not in [*meanings]:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, meanings))}; got {value!r}.")
    return meanings[value]


def positive(name: str, value: Any, default: int) -> int:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
        raise ValueError(f"{name} must be a whole number from 1 up; got {value!r}.")
    return default if value is None else index(value)


def token_rows(inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A dict of new, flat lists for each sample. `inputs` holds one sample or a batch, or is a list of such."""
    rows = [row for part in ([inputs] if isinstance(inputs, Mapping) else inputs) for row in _rows_of(part)]
    if not rows:
        raise ValueError("The batch is empty. Give at least one sample.")
    for number, row in enumerate(rows):
        row.setdefault("attention_mask", [1] * len(row["input_ids"]))
        sizes = {key: len(values) for key, values in row.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Sample {number} has ids and masks of unequal lengths: {sizes}. Make them together.")
        if (answers := row.pop("assistant_masks", None)) is not None:
            row["prompt_mask"] = [not answer for answer in answers]
        if "prompt_mask" in row and not all(row["attention_mask"]):
            row["prompt_mask"] = [*map(min, row["prompt_mask"], row["attention_mask"])]
        if row.keys() != rows[0].keys():
            raise ValueError(f"Sample {number} has {[*row]}, and sample 0 has {[*rows[0]]}. Give all the same masks.")
    return rows


def _rows_of(inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(inputs, Mapping) or inputs.get("input_ids") is None:
        found = f"the keys {[*inputs]}" if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"A tokenized sample is a dict with input_ids; got {found}. Pass text as text=, images as images=, "
            "and a conversation to apply_chat_template."
        )
    columns = {key: _listed(inputs[key]) for key in TOKEN_KEYS if inputs.get(key) is not None}
    if not columns["input_ids"] or not isinstance(columns["input_ids"][0], list):
        return [columns]
    sizes = {key: len(rows) if rows and isinstance(rows[0], list) else 0 for key, rows in columns.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"The batch has unequal numbers of rows: {sizes}. Make its ids and masks together.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _listed(values: Any) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    if not isinstance(values, list | tuple):
        return values
    return [*values] if not values or isinstance(values[0], int) else [*map(_listed, values)]


def flattened(keywords: Mapping[str, Any], refused: Sequence[str]) -> dict[str, Any]:
    """The keywords, with transformers' nested ones among them. `refused` names the media that the model lacks."""
    flat = dict(keywords)
    for name in refused:
        if flat.pop(name, None) is not None:
            raise ValueError(f"This model does not read {name}. Leave that out.")
    for name in ("text_kwargs", "images_kwargs", "audio_kwargs", "common_kwargs"):
        flat = dict(flat.pop(name, None) or {}) | flat
    return flat


def image_list(images: Any) -> list[Any]:
    if images is None:
        return []
    return [*images] if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]


def media_by_sample(
    media: Any, counts: list[int], token: str, listed: Callable[[Any], list[Any]] = image_list, kind: str = "image"
) -> list[list[Any]]:
    """From nothing, one item, a flat list in reading order or a list per sample. `counts` are the samples' tokens."""
    given, items = listed(media), "images" if kind == "image" else "clips"
    if any(part is None or (isinstance(part, list | tuple) and not _is_one(part, listed)) for part in given):
        if len(given) != len(counts):
            raise ValueError(f"There are {len(counts)} samples and {len(given)} lists of {items}. Give one for each.")
        groups, remark = [*map(listed, given)], ""
    else:
        starts = [0, *accumulate(counts[:-1]), None]  # what is left over counts against the last sample
        groups = [given[start:stop] for start, stop in pairwise(starts)]
        remark = f" (in all, {sum(counts)} tokens and {len(given)} {items})" * (len(counts) > 1)
    for number, (count, group) in enumerate(zip(counts, groups, strict=True)):
        if count != len(group):
            raise ValueError(
                f"Sample {number} has {count} {kind} tokens and {len(group)} {items}{remark}. "
                f"Write {token} once for each."
            )
    return groups


def _is_one(part: Any, listed: Callable[[Any], list[Any]]) -> bool:
    """Whether a list or tuple is itself one item, as samples with their rate are."""
    return any(item is part for item in listed(part))


def read_each(sources: list[Any], read: Callable[[Any], Any], title: str) -> list[Any]:
    """An error gains the `title` and the place of its source."""
    items = []
    for place, source in enumerate(sources):
        try:
            items.append(read(source))
        except ValueError as error:
            raise ValueError(f"{title} {place} (it has {len(sources)}): {error}") from error
    return items


def read_images(groups: list[list[Any]], allow_urls: bool) -> list[Image]:
    """All samples' images in one list."""
    for group in groups:
        require_few_pixels(group)
    read = partial(read_image, allow_urls=allow_urls)
    return [image for number, group in enumerate(groups) for image in read_each(group, read, f"Sample {number}, image")]
