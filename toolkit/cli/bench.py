"""Time the stock model beside pruned ones."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..evaluation.benchmark import DEFAULT_QUESTION, run_benchmark
from ..evaluation.shapes import SHAPES
from ..files import Json, require_apart
from .loading_flags import add_loading_flags, add_model_flag, chosen_loader
from .options import add_count, add_limit_flags, add_pruning_flags, pruning_choice
from .terminal import emit, markdown_table, one_line, say

PARTS = {
    "first_token": "Time to first token",
    "image_processing": "- image processing",
    "tower": "- tower",
    "language_model": "- language model",
}
SPEEDUPS = {
    "first_token": "first token",
    "language_model": "language model",
    "rows_alone": "language model, rows alone",
    "decoding_step": "decoding",
}


def add_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    add_model_flag(source)
    source.add_argument("--shape", choices=list(SHAPES), help="an architecture with random weights")
    parser.add_argument("--image", help="default: the sample image")
    parser.add_argument("--question", help=f"for --model (default: {DEFAULT_QUESTION})")
    add_count(parser, "--batch", 1, "unequal rows, also timed alone")
    add_count(parser, "--rounds", 5)
    add_count(parser, "--new-tokens", 16)
    parser.add_argument("--journal", type=Path, metavar="FILE", help="save each round here, and resume from it")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_pruning_flags(parser, several=True)
    add_limit_flags(parser, "image_pixels")


def run(arguments: Namespace) -> None:
    if arguments.shape and arguments.question:
        raise ValueError("A shape has no tokenizer, so it cannot read --question. Leave it out, or give --model.")
    if arguments.shape and (arguments.device_map or arguments.revision):
        raise ValueError("A shape is built on one device, not loaded. Leave out --device-map and --revision.")
    choice, loader, name = pruning_choice(arguments), chosen_loader(arguments), arguments.shape or arguments.model
    if arguments.journal:
        require_apart(arguments.journal, "--journal", [*filter(None, [arguments.image]), *choice.files])
    flags = "revision", "image", "question", "batch", "rounds", "new_tokens", "journal"
    options = {flag: getattr(arguments, flag) for flag in flags}
    report = run_benchmark(name, loader, choice, say, is_shape=bool(arguments.shape), **options)
    emit(json.dumps(report) if arguments.json else format_report(report))


def format_report(report: Json) -> str:
    columns = [_cells(result, len(report["text_tokens"])) for result in report["results"]]
    header = ["", *(result["name"] for result in report["results"])]
    table = markdown_table(header, [[label, *(column[label] for column in columns)] for label in columns[0]])
    heading = (
        "{model}{random}; {hardware}; {dtype}; {weights} MB of weights\n"
        "Tokens per row: {visual_tokens} visual, {text_tokens} text. Median (least-most) of {rounds} rounds.\n"
    ).format(
        **report | {"model": one_line(report["model"])},
        random=" with random weights" * report["random_weights"],
        weights=_megabytes(report["weight_bytes"]),
    )
    return "\n".join([heading, table])


def _cells(result: Json, rows: int) -> dict[str, str]:
    seconds, speedup = result["seconds"], result["speedup"]
    cells = {"Visual-token work kept": f"{result['keep']:.1%}"}
    cells |= {
        f"{label}, ms": _spread({key: 1000 * value for key, value in seconds[part].items()}, 0)
        for part, label in PARTS.items()
    }
    if step := seconds.get("decoding_step"):
        rate = {"median": rows / step["median"], "min": rows / step["max"], "max": rows / step["min"]}
        cells["Decoding, tokens/s"] = _spread(rate, 1)
    cells |= {f"Speed-up: {label}": _spread(speedup[part], 2) for part, label in SPEEDUPS.items() if part in speedup}
    if "batch_gain_over_rows_alone" in result:
        cells["Batch's gain over its rows'"] = _spread(result["batch_gain_over_rows_alone"], 2)
    return cells | {
        "Choosing and merging, of prefill": f"{result['pruning_share']:.1%}",
        "Cache, MB": _megabytes(result["cache_bytes"]),
        "Peak memory beyond weights, MB": _megabytes(result["peak_bytes"]),
    }


def _spread(values: dict[str, float], digits: int) -> str:
    return "{median:.{digits}f} ({min:.{digits}f}-{max:.{digits}f})".format(**values, digits=digits)


def _megabytes(size: int | None) -> str:
    return "not reported" if size is None else f"{size / 1e6:.1f}"
