"""`leanvlm bench`: running the benchmark, and its table."""

import json
from argparse import Namespace

from leanvlm.utils.checks import InputError

from ..evaluation.benchmark import run_benchmark
from ..storage.files import Json, require_apart
from .loading_flags import chosen_loader, pruning_choice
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


def run(arguments: Namespace) -> None:
    if arguments.shape and arguments.question:
        raise InputError("A shape has no tokenizer, so it cannot read --question. Leave it out, or give --model.")
    if arguments.shape and (arguments.device_map or arguments.revision):
        raise InputError("A shape is built on one device, not loaded. Leave out --device-map and --revision.")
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
