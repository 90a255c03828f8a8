"""The flags that say which revision of a model is loaded, where to and how. All commands load through `Loader`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate.utils import check_device_map
from transformers import PreTrainedConfig, PreTrainedModel

from ..conversions.hub_source import Source, with_options
from ..conversions.loading import load
from ..conversions.model_paths import utf8_path
from ..conversions.quantized import fixed_dtype
from ..hardware import pick_device, pick_dtype
from ..models.pruning.methods import Pruning
from ..processes import ALONE, Team
from .device_maps import STRATEGIES, device_map, main_device, max_memory
from .options import add_hardware_flags

SPEED_FLAGS = ("device_map", "max_memory", "attn_implementation")


def add_loading_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", help="of a model on the Hub: a branch, a tag or a commit")
    add_hardware_flags(parser)
    group = parser.add_argument_group("loading", "These go to from_pretrained.")
    group.add_argument(
        "--device-map", type=device_map, metavar="MAP", help=f"{', '.join(STRATEGIES)}; or JSON, in place or in a file"
    )
    group.add_argument("--max-memory", type=max_memory, metavar="0=20GiB,cpu=60GiB", help="for --device-map auto")
    group.add_argument("--offload-folder", metavar="FOLDER", help="for weights that --device-map sends to the disk")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as sdpa, eager or flash_attention_2")


def at_revision(name: str, revision: str | None) -> Source:
    name = utf8_path(name)
    if revision is not None and Path(name).is_dir():
        raise ValueError(f"{name} is a folder, and only a model on the Hub has revisions. Leave out {revision!r}.")
    return name if revision is None else with_options(name, revision=revision)


def chosen_source(arguments: Namespace) -> Source:
    return at_revision(arguments.model, arguments.revision)


def chosen_device(arguments: Namespace, team: Team = ALONE) -> torch.device:
    """The device, or the main one of a map. Flags that cannot work are refused."""
    places, limits = arguments.device_map, arguments.max_memory
    if limits and places not in STRATEGIES:
        raise ValueError("--max-memory is for a map that is worked out. Add --device-map auto, or leave it out.")
    if places is None:
        if arguments.offload_folder:
            raise ValueError("--offload-folder is for a map that names the disk. Add --device-map, or leave it out.")
        return team.device(arguments.device)
    if arguments.device != "auto":
        raise ValueError("--device and --device-map both say where the model goes. Give one of them.")
    if team.size > 1:
        raise ValueError(
            "--device-map spreads one model over the devices, and the launcher starts a model on each. "
            "Leave out the flag, or run the command without the launcher."
        )
    named = places.values() if isinstance(places, dict) else limits
    return main_device(named) if named else pick_device()


def _check_attention(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """For what transformers would load, and then run wrongly or not at all."""
    if name.startswith("paged"):
        raise ValueError(f"{name} is for continuous batching, and gives wrong answers without it. Use sdpa or eager.")
    if name.startswith("flash_attention") and device.type == "cpu":
        raise ValueError(f"{name} needs a GPU, and the model goes to the CPU. Use sdpa there.")
    if name.startswith("flash_attention") and dtype == torch.float32:
        raise ValueError(f"{name} does not take float32. Give --dtype bfloat16, or use sdpa.")


class Loader(NamedTuple):
    """What the flags ask for, checked. No weights are read until `load`."""

    source: Source
    arguments: Namespace
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def from_flags(cls, source: Source, config: PreTrainedConfig, arguments: Namespace, team: Team = ALONE) -> "Loader":
        device = chosen_device(arguments, team)
        dtype = fixed_dtype(config, arguments.dtype) or pick_dtype(device, config.dtype, arguments.dtype)
        _check_attention(arguments.attn_implementation or "", device, dtype)
        return cls(source, arguments, device, dtype)

    @property
    def speed_flags(self) -> dict[str, object]:
        """What a stored timing depends on beside the hardware and the dtype. None where a flag is not given."""
        values = {name: getattr(self.arguments, name) for name in SPEED_FLAGS}
        limits = values["max_memory"]
        return values | {"max_memory": limits and {str(place): size for place, size in limits.items()}}

    @property
    def options(self) -> dict[str, object]:
        """For `from_pretrained`."""
        given = {name: value for name in (*SPEED_FLAGS, "offload_folder") if (value := getattr(self.arguments, name))}
        return {"dtype": self.dtype, "device_map": self.device, **given}

    def load(self, pruning: Pruning | None = None) -> PreTrainedModel:
        return self.checked(load(self.source, pruning, **self.options))

    def checked(self, model: PreTrainedModel) -> PreTrainedModel:
        """If a map names only one device, transformers leaves on the CPU whatever it misses."""
        if isinstance(self.arguments.device_map, dict):
            check_device_map(model, self.arguments.device_map)
        return model
