"""The flags that say which revision of a model is loaded, where to and how."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from pathlib import Path

from accelerate.utils import convert_file_size_to_int

from leanvlm.conversions.hub_source import Source
from leanvlm.conversions.loading import load_config
from leanvlm.models.pruning.methods import Pruning

from ..engine import Engine
from ..files import read_text
from ..hardware import DTYPES
from ..loader import SPEED_OPTIONS, STRATEGIES, Loader, at_revision
from ..processes import ALONE, ProcessGroup
from .options import DEFAULT_MODEL, chosen_limits, pruning_choice

EXAMPLE_MAP = '{"model": 0, "lm_head": "cpu"}'
Place = int | str  # an accelerator's number, a device's name, or "disk"


def add_model_flag(parser: _ActionsContainer, meaning: str = "a Hub id or a folder") -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"{meaning} (default: %(default)s)")


def add_loading_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="of a model on the Hub: a branch, a tag or a commit")
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:0 (default: the accelerator, if any)")
    parser.add_argument("--dtype", default="auto", choices=["auto", *DTYPES], help="default: the fastest sound one")
    group = parser.add_argument_group("loading", "These go to from_pretrained.")
    group.add_argument(
        "--device-map", type=device_map, metavar="MAP", help=f"{', '.join(STRATEGIES)}; or JSON, in place or in a file"
    )
    group.add_argument("--max-memory", type=max_memory, metavar="0=20GiB,cpu=60GiB", help="for --device-map auto")
    group.add_argument("--offload-folder", metavar="FOLDER", help="for weights that --device-map sends to the disk")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as sdpa, eager or flash_attention_2")


def chosen_source(arguments: Namespace) -> Source:
    return at_revision(arguments.model, arguments.revision)


def chosen_loader(arguments: Namespace, processes: ProcessGroup = ALONE) -> Loader:
    """Flags that do not go together are refused."""
    placement = arguments.device_map
    if arguments.max_memory and placement not in STRATEGIES:
        raise ValueError("--max-memory is for a map that is worked out. Add --device-map auto, or leave it out.")
    if placement is None and arguments.offload_folder:
        raise ValueError("--offload-folder is for a map that names the disk. Add --device-map, or leave it out.")
    if placement is not None and arguments.device != "auto":
        raise ValueError("--device and --device-map both say where the model goes. Give one of them.")
    if placement is not None and processes.size > 1:
        raise ValueError(
            "--device-map spreads one model over the devices, and the launcher starts a model on each. "
            "Leave out the flag, or run the command without the launcher."
        )
    options = {name: getattr(arguments, name) or None for name in (*SPEED_OPTIONS, "offload_folder")}
    return Loader(arguments.device, arguments.dtype, processes, **options)


def chosen_engine(arguments: Namespace, processes: ProcessGroup = ALONE, pruning: Pruning | None = None) -> Engine:
    """Its weights are read when they are first needed."""
    named = {key: value for key in ("max_new_tokens", "frames", "allow_urls") if (value := vars(arguments).get(key))}
    source, loader = chosen_source(arguments), chosen_loader(arguments, processes)
    pruning = pruning or pruning_choice(arguments).one(load_config(source))
    return Engine(source, pruning, limits=chosen_limits(arguments), lazy=True, loader=loader, **named)


def device_map(text: str) -> str | dict[str, Place]:
    """A strategy, a device, or a map as JSON: in place or in a file."""
    if text in STRATEGIES:
        return text
    if not text.lstrip().startswith("{") and Path(text).suffix != ".json":
        return {"": _place(text)}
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


def max_memory(text: str) -> dict[Place, int]:
    try:
        pairs = (pair.split("=") for pair in text.split(","))
        return {_place(name.strip()): convert_file_size_to_int(size.strip()) for name, size in pairs}
    except ValueError:
        raise ArgumentTypeError(f"must be sizes with commas, such as 0=20GiB,cpu=60GiB; got {text!r}") from None


def _place(name: str) -> Place:
    return int(name) if name.isdecimal() else name
