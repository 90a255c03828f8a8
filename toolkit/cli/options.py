"""Flags that several commands share."""

import json
import os
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, _ActionsContainer
from pathlib import Path
from typing import Any

from PIL import Image

from ..defaults import DTYPE_NAMES, LIMITS, METHOD_NAMES, QUANTIZATIONS, STRATEGIES

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MISTAKE = 2  # the exit status after bad input
SOME_FAILED = 1  # the exit status when some of many inputs were left out, and the rest is done
EXAMPLE_MEMORY = "0=20GiB,cpu=60GiB"
EXAMPLE_MAP = '{"model": 0, "lm_head": "cpu"}'
Place = int | str  # an accelerator's number, a device's name, or "disk"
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
    count: dict[str, Any] = {"nargs": "+", "default": []} if several else {}
    group.add_argument("--method", help=f"one of: {', '.join(METHOD_NAMES)}", **(count if methods else {}))
    group.add_argument("--pruning", metavar="FILE", help="settings from `leanvlm tune`, or a JSON object", **count)
    budget = group if several else group.add_mutually_exclusive_group()
    budget.add_argument("--keep", type=float, metavar="SHARE", help="share of visual-token work to keep", **count)
    budget.add_argument(
        "--retained-tokens", type=int, metavar="N", help="of every 576; presets: 192, 128, 96, 64", **count
    )
    group.add_argument("--pruning-loc", type=_layers, metavar="A,B,C", help="layers after which to prune, from 0")
    if not several:
        group.add_argument("--audio-keep", type=float, metavar="SHARE", help="also prune audio tokens, to this share")
        group.add_argument("--skip-blank", action="store_const", const=True, help="for pages: leave out blank regions")


def add_limit_flags(parser: ArgumentParser, *names: str) -> None:
    """Those that are named, or all."""
    group = parser.add_argument_group("limits", "Larger input is refused.")
    defaults = LIMITS | {"image_pixels": Image.MAX_IMAGE_PIXELS, "prompt_tokens": "the model's"}
    for name in names or MEANINGS:
        meaning = f"{MEANINGS[name]} (default: {defaults[name]})"
        add_count(group, f"--max-{name.replace('_', '-')}", meaning=meaning)


def add_model_flag(parser: _ActionsContainer, meaning: str = "a Hub id or a folder") -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"{meaning} (default: %(default)s)")


def add_image_folder_flag(parser: _ActionsContainer) -> None:
    meaning = "where the media that a file names are (default: beside that file)"
    parser.add_argument("--image-folder", type=_folder, metavar="FOLDER", help=meaning)


def _folder(text: str) -> Path:
    if not os.path.isdir(text):  # noqa: PTH112 - Path raises on long text
        raise ArgumentTypeError(f"must be a folder that exists; got {text!r}")
    return Path(text)


def add_quantize_flag(parser: ArgumentParser, several: bool = False) -> None:
    meaning = "int8 is faster on a CPU, and changes some answers; default: int8 where it is known to keep the score" + (
        "; stock is never quantized" if several else ""
    )
    parser.add_argument("--quantize", nargs="+" if several else None, choices=QUANTIZATIONS, help=meaning)


def add_compile_flag(parser: ArgumentParser, default: str = "on an accelerator, from --max-new-tokens 512") -> None:
    meaning = f"run the model as compiled graphs, after a wait for the compiler (default: {default})"
    parser.add_argument("--compile", action=BooleanOptionalAction, help=meaning)


def add_adapter_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--adapter", metavar="LORA", help="a PEFT adapter's folder or Hub id, to put on --model")


def add_max_pixels_flag(parser: ArgumentParser) -> None:
    add_count(parser, "--max-pixels", meaning="scale each image down to at most N pixels")


def add_ray_flag(parser: _ActionsContainer) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="share the work among a Ray cluster's machines, such as auto")


def add_loading_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="of a model on the Hub: a branch, a tag or a commit")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:0 (default: the accelerator, if any)")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", *DTYPE_NAMES],
        help="default: bfloat16 where the device has it, else float32",
    )
    group = parser.add_argument_group("loading", "These go to from_pretrained.")
    group.add_argument(
        "--device-map", type=device_map, metavar="MAP", help=f"{', '.join(STRATEGIES)}; or JSON, in place or in a file"
    )
    group.add_argument("--max-memory", type=max_memory, metavar=EXAMPLE_MEMORY, help="for --device-map auto")
    group.add_argument("--offload-folder", metavar="FOLDER", help="for weights that --device-map sends to the disk")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as sdpa, eager or flash_attention_2")


def device_map(text: str) -> str | dict[str, Place]:
    """A strategy, a device, or a map as JSON: in place or in a file."""
    if text in STRATEGIES:
        return text
    if not text.lstrip().startswith("{") and Path(text).suffix != ".json":
        return {"": _place(text)}
    from ..storage.files import read_text  # here, as it imports filelock, which would slow `--help`

    try:
        placement = json.loads(text if text.lstrip().startswith("{") else read_text(Path(text)))
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"is not valid JSON ({error}). Write '{EXAMPLE_MAP}'") from None
    except ValueError as error:
        raise ArgumentTypeError(str(error).removesuffix(".")) from None
    if (
        not isinstance(placement, dict)
        or not placement
        or not all(type(one) in (int, str) for one in placement.values())
    ):
        raise ArgumentTypeError(f"must name a device for each module, such as '{EXAMPLE_MAP}'")
    return {module: _place(str(place)) for module, place in placement.items()}


def max_memory(text: str) -> dict[Place, str]:
    """accelerate reads the sizes later, since it imports torch."""
    try:
        pairs = (pair.split("=") for pair in text.split(","))
        return {_place(name.strip()): size.strip() for name, size in pairs}
    except ValueError:
        raise ArgumentTypeError(f"must be sizes with commas, such as {EXAMPLE_MEMORY}; got {text!r}") from None


def _place(name: str) -> Place:
    return int(name) if name.isdecimal() else name
