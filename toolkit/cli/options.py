"""Flags that several commands share, and what they mean."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from PIL import Image

from leanvlm.models.pruning.methods import METHODS
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits

from ..files import Json
from ..pruning_files import BUDGETS, PruningChoice

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MISTAKE = 2  # the exit status after bad input
SOME_FAILED = 1  # the exit status when some of many inputs were left out, and the rest is done
MEANINGS = {
    "image_pixels": "of an image or a frame",
    "prompt_tokens": "with the media's",
    "images": "in one request, with its clips and videos",
    "audio_seconds": "of a clip",
    "video_seconds": "of a video",
}


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number from 1 up; got {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number from 0 up; got {text!r}")
    return int(text)


def add_count(parser: _ActionsContainer, flag: str, default: int | None = None, meaning: str = "") -> None:
    shown = "" if default is None else f"(default: {default})"
    parser.add_argument(flag, type=positive_integer, default=default, metavar="N", help=f"{meaning} {shown}".strip())


def _layers(text: str) -> list[int]:
    try:
        return [int(layer) for layer in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"must be layer numbers with commas, such as 2,6,15; got {text!r}") from None


def add_pruning_flags(parser: ArgumentParser, several: bool = False, methods: bool = False) -> None:
    """With `several`, the flags take many budgets and files; with `methods`, many methods too."""
    group = parser.add_argument_group(
        "pruning", "A budget without a method changes a converted model's, or SparseVLM's."
    )
    count: Json = {"nargs": "+", "default": []} if several else {}
    group.add_argument("--method", help=f"one of: {', '.join(METHODS)}", **(count if methods else {}))
    group.add_argument("--pruning", metavar="FILE", help="settings from `leanvlm tune`, or a JSON object", **count)
    budget = group if several else group.add_mutually_exclusive_group()
    budget.add_argument("--keep", type=float, metavar="SHARE", help="share of visual-token work to keep", **count)
    budget.add_argument("--retained-tokens", type=int, metavar="N", help="of every 576; presets: 192, 128, 64", **count)
    group.add_argument("--pruning-loc", type=_layers, metavar="A,B,C", help="layers after which to prune, from 0")
    if not several:
        group.add_argument("--audio-keep", type=float, metavar="SHARE", help="also prune audio tokens, to this share")
        group.add_argument("--skip-blank", action="store_const", const=True, help="for pages: leave out blank regions")


def pruning_choice(arguments: Namespace) -> PruningChoice:
    def listed(name: str) -> list[Any]:
        value = getattr(arguments, name, None)
        return [] if value is None else value if isinstance(value, list) else [value]

    budgets = [{name: value} for name in BUDGETS for value in listed(name)]
    extras = {name: value for name in ("audio_keep", "skip_blank") for value in listed(name)}
    return PruningChoice(listed("method"), listed("pruning"), budgets, arguments.pruning_loc, extras)


def add_limit_flags(parser: ArgumentParser, *names: str) -> None:
    """Those that are named, or all."""
    group = parser.add_argument_group("limits", "Larger input is refused.")
    defaults = asdict(DEFAULT_LIMITS) | {"image_pixels": Image.MAX_IMAGE_PIXELS, "prompt_tokens": "the model's"}
    for name in names or MEANINGS:
        meaning = f"{MEANINGS[name]} (default: {defaults[name]})"
        add_count(group, f"--max-{name.replace('_', '-')}", meaning=meaning)


def chosen_limits(arguments: Namespace) -> Limits:
    given = {name: getattr(arguments, f"max_{name}", None) for name in asdict(DEFAULT_LIMITS)}
    return Limits(**{name: value for name, value in given.items() if value is not None})


@contextmanager
def pixel_limit(arguments: Namespace) -> Iterator[None]:
    """Pillow takes this limit only as a setting of its own, which also holds within the processors."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = getattr(arguments, "max_image_pixels", None) or before
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
