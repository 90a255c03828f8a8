"""Reading `--device-map` and `--max-memory`, which mean what `from_pretrained`'s arguments do."""

import json
from argparse import ArgumentTypeError
from collections.abc import Iterable
from pathlib import Path

import torch
from accelerate.utils import convert_file_size_to_int

from ..files import read_text
from ..hardware import pick_device

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
EXAMPLE = '{"model": 0, "lm_head": "cpu"}'

Place = int | str  # an accelerator's number, a device's name, or "disk"
DeviceMap = str | dict[str, Place]


def device_map(text: str) -> DeviceMap:
    """A strategy, a device, or a map as JSON: in place or in a file."""
    if text in STRATEGIES:
        return text
    if not text.lstrip().startswith("{") and Path(text).suffix != ".json":
        return {"": _place(text)}
    try:
        places = json.loads(text if text.lstrip().startswith("{") else read_text(Path(text)))
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"is not valid JSON ({error}). Write '{EXAMPLE}'") from None
    except ValueError as error:
        raise ArgumentTypeError(str(error).removesuffix(".")) from None
    if not isinstance(places, dict) or not places or not all(type(one) in (int, str) for one in places.values()):
        raise ArgumentTypeError(f"must name a device for each module, such as '{EXAMPLE}'")
    return {module: _place(str(place)) for module, place in places.items()}


def max_memory(text: str) -> dict[Place, int]:
    try:
        pairs = (pair.split("=") for pair in text.split(","))
        return {_place(name.strip()): convert_file_size_to_int(size.strip()) for name, size in pairs}
    except ValueError:
        raise ArgumentTypeError(f"must be sizes with commas, such as 0=20GiB,cpu=60GiB; got {text!r}") from None


def _place(name: str) -> Place:
    return int(name) if name.isdecimal() else name


def main_device(places: Iterable[Place]) -> torch.device:
    """Where offloaded modules run: the first accelerator among the places, or else the CPU. All must exist."""
    accelerator, devices = pick_device(), []
    for place in places:
        if isinstance(place, int) and accelerator.type == "cpu":
            raise ValueError(f"This machine has no accelerator, so no device {place}. Use cpu or disk.")
        if place not in ("cpu", "disk"):
            devices.append(pick_device(f"{accelerator.type}:{place}" if isinstance(place, int) else place))
    return devices[0] if devices else torch.device("cpu")
