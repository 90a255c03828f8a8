"""Flags that several commands share, and what they mean."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ..conversions.loading import own_or_auto
from ..hardware import DTYPES
from ..models.pruning.methods import METHODS, read_settings
from ..models.pruning.settings import PruningSettings
from ..pruning_files import read_pruning

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BUDGETS = ("keep", "retained_tokens")
WITHOUT_BUDGET = ("none", "downscale")
MISTAKE = 2  # the exit status after bad input
SOME_FAILED = 1  # the exit status when some of many inputs were left out, and the rest is done


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number from 1 up; got {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a whole number from 0 up; got {text!r}")
    return int(text)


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
    group.add_argument("--method", help=f"one of: {', '.join(METHODS)}", **(count if methods else {}))
    group.add_argument("--pruning", metavar="FILE", help="settings from `leanvlm tune`, or a JSON object", **count)
    budget = group if several else group.add_mutually_exclusive_group()
    budget.add_argument("--keep", type=float, metavar="SHARE", help="share of visual-token work to keep", **count)
    budget.add_argument("--retained-tokens", type=int, metavar="N", help="of every 576; presets: 192, 128, 64", **count)
    group.add_argument("--pruning-loc", type=_layers, metavar="A,B,C", help="layers after which to prune, from 0")
    if not several:
        group.add_argument("--audio-keep", type=float, metavar="SHARE", help="also prune audio tokens, to this share")
        group.add_argument("--skip-blank", action="store_const", const=True, help="for pages: leave out blank regions")


def add_hardware_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="such as cpu or cuda:0 (default: the accelerator, if any)")
    parser.add_argument("--dtype", default="auto", choices=["auto", *DTYPES], help="default: the fastest sound one")


def chosen_settings(config: Any, arguments: Namespace) -> PruningSettings:
    """One setting: that of `--pruning` or of the config, changed by the other flags. For a stock model, `auto`."""
    budget = {name: getattr(arguments, name) for name in BUDGETS if getattr(arguments, name) is not None}
    if arguments.pruning is not None:
        stored = _given(arguments.pruning)
    else:
        stored = config.pruning if budget or arguments.pruning_loc else own_or_auto(config)
    settings = _changed(config, stored, arguments.method, budget, arguments.pruning_loc)
    extras = {
        name: value for name in ("audio_keep", "skip_blank") if (value := getattr(arguments, name, None)) is not None
    }
    return config.pruning_settings(replace(settings, **extras))


def listed_settings(config: Any, arguments: Namespace) -> list[PruningSettings]:
    """Each `--pruning` as it is, then each method at each budget. Empty if no flag is given."""
    methods = [arguments.method] if isinstance(arguments.method, str) else arguments.method
    budgets = [{name: value} for name in BUDGETS for value in getattr(arguments, name)]
    settings = [config.pruning_settings(_given(source)) for source in arguments.pruning]
    for method in methods or ([None] if budgets or arguments.pruning_loc else []):
        if method in ("auto", *WITHOUT_BUDGET) and len(methods) > 1:
            settings.append(config.pruning_settings({"method": method}))
        else:
            settings += [
                _changed(config, config.pruning, method, one, arguments.pruning_loc) for one in budgets or [{}]
            ]
    return settings


def pruning_files(arguments: Namespace) -> list[str]:
    """Those that `--pruning` reads."""
    given = [arguments.pruning] if isinstance(arguments.pruning, str) else arguments.pruning or []
    return [*filter(_is_file_name, given)]


def _is_file_name(source: str) -> bool:
    return not source.lstrip().startswith("{")


def _given(source: str) -> dict[str, Any]:
    if _is_file_name(source):
        return read_pruning(source).to_dict()
    try:
        return read_settings(json.loads(source)).to_dict()
    except json.JSONDecodeError as error:
        raise ValueError(f"""--pruning is not valid JSON ({error}). Write '{{"method": "auto"}}'.""") from error


def _changed(
    config: Any, stored: dict[str, Any], method: str | None, budget: dict[str, Any], layers: list[int] | None
) -> PruningSettings:
    changes = budget | ({} if layers is None else {"pruning_loc": layers})
    if method not in (None, stored["method"]):
        stored = {"method": method}
    elif stored["method"] in WITHOUT_BUDGET and changes and method is None:
        stored = {"tower": stored.get("tower"), "skip_blank": stored.get("skip_blank", False)}
    elif method == "none" and not changes:
        stored = {"method": method}
    return config.pruning_settings(
        {name: value for name, value in stored.items() if not (budget and name in BUDGETS)} | changes
    )


def progress_bar(title: str, unit: str, **options: Any) -> Any:
    """Into a log file, it writes seldom."""
    return tqdm(desc=title, unit=unit, miniters=0, mininterval=0.1 if sys.stderr.isatty() else 30, **options)
