"""Flags that several commands share, and what they mean."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from ..hardware import DTYPES
from ..models.pruning.methods import METHODS
from ..models.pruning.settings import PruningSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BUDGETS = ("keep", "retained_tokens")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number from 1 up; got {text!r}")
    return int(text)


def _layers(text: str) -> list[int]:
    try:
        return [int(layer) for layer in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"must be layer numbers with commas, such as 2,6,15; got {text!r}") from None


def add_pruning_flags(parser: ArgumentParser, several: bool = False) -> None:
    group = parser.add_argument_group(
        "pruning", "Flags change a converted model's settings, or else SparseVLM's defaults."
    )
    group.add_argument("--method", help=f"one of: {', '.join(METHODS)}")
    budget = group if several else group.add_mutually_exclusive_group()
    count: dict[str, Any] = {"nargs": "+", "default": []} if several else {}
    budget.add_argument("--keep", type=float, metavar="SHARE", help="share of visual-token work to keep", **count)
    budget.add_argument("--retained-tokens", type=int, metavar="N", help="of every 576; presets: 192, 128, 64", **count)
    group.add_argument("--pruning-loc", type=_layers, metavar="A,B,C", help="layers after which to prune, from 0")


def add_hardware_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:0 (default: the accelerator, if any)")
    parser.add_argument("--dtype", default="auto", choices=["auto", *DTYPES], help="default: the fastest sound one")


def chosen_settings(config: Any, arguments: Namespace, budget: dict[str, Any] | None = None) -> PruningSettings:
    """The config's settings, changed by the flags. `budget` stands in for the budget flags."""
    if budget is None:
        budget = {name: getattr(arguments, name) for name in BUDGETS if getattr(arguments, name) is not None}
    changes = budget | ({} if arguments.pruning_loc is None else {"pruning_loc": arguments.pruning_loc})
    stored = config.pruning
    if arguments.method not in (None, stored["method"]):
        stored = {"method": arguments.method}
    elif stored["method"] == "none" and changes and arguments.method is None:
        stored = {}
    return config.pruning_settings(
        {name: value for name, value in stored.items() if not (budget and name in BUDGETS)} | changes
    )


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
