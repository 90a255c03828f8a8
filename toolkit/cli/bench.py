"""Time the stock model beside pruned ones."""

import json
import os
from argparse import ArgumentParser, Namespace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from ..conversions.loading import load_config, load_processor
from ..evaluation.benchmark import Benchmark
from ..evaluation.journal import Journal
from ..evaluation.naming import named_settings
from ..evaluation.shapes import SHAPES, random_model
from ..evaluation.timing import Contender, stock_twin, weight_bytes
from ..evaluation.workloads import chat_workload, synthetic_workload, visual_tokens
from ..files import require_apart
from ..hardware import describe, dtype_name
from ..processors.image_reading import read_image
from .bench_table import format_report
from .limit_flags import add_limit_flags, pixel_limit
from .loading_flags import Loader, add_loading_flags, chosen_source
from .options import (
    DEFAULT_MODEL,
    add_pruning_flags,
    listed_settings,
    positive_integer,
    pruning_files,
)
from .terminal import emit, say

DEFAULT_QUESTION = "What does this picture show?"


def add_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    source.add_argument("--shape", choices=list(SHAPES), help="an architecture with random weights")
    parser.add_argument("--image", help="default: the sample image")
    parser.add_argument("--question", help=f"for --model (default: {DEFAULT_QUESTION})")
    parser.add_argument("--batch", type=positive_integer, default=1, metavar="N", help="unequal rows, also timed alone")
    parser.add_argument("--rounds", type=positive_integer, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--new-tokens", type=positive_integer, default=16, metavar="N", help="default: %(default)s")
    parser.add_argument("--journal", type=Path, metavar="FILE", help="save each round here, and resume from it")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_pruning_flags(parser, several=True)
    add_limit_flags(parser, "image_pixels")


def run(arguments: Namespace) -> None:
    with pixel_limit(arguments):
        _measure(arguments)


def _measure(arguments: Namespace) -> None:
    if arguments.shape and arguments.question:
        raise ValueError("A shape has no tokenizer, so it cannot read --question. Leave it out, or give --model.")
    if arguments.shape and (arguments.device_map or arguments.revision):
        raise ValueError("A shape is built on one device, not loaded. Leave out --device-map and --revision.")
    if arguments.journal:
        require_apart(arguments.journal, "--journal", [*filter(None, [arguments.image]), *pruning_files(arguments)])
    image = read_image(arguments.image or str(files("leanvlm") / "sample.png"))
    if arguments.shape and not arguments.image:
        image = image.resize(SHAPES[arguments.shape].image_size or image.size)
    source = arguments.shape or chosen_source(arguments)
    config = SHAPES[arguments.shape].config() if arguments.shape else load_config(source)
    loader = Loader.from_flags(source, config, arguments)
    settings = named_settings(config, listed_settings(config, arguments) or [config.pruning_settings()])
    if arguments.shape:
        workload = synthetic_workload(config, image)
    else:
        workload = chat_workload(load_processor(source), image, arguments.question or DEFAULT_QUESTION)
    inputs = workload(range(arguments.batch))
    visual = visual_tokens(config, inputs)
    setup = {
        "model": arguments.shape or arguments.model,
        "random_weights": bool(arguments.shape),
        "image": arguments.image,
        "visual_tokens": visual.tolist(),
        "text_tokens": (inputs["attention_mask"].sum(1) - visual).tolist(),
        "new_tokens": arguments.new_tokens,
        "pruning": {name: one.to_dict() for name, one in settings.items()},
        "hardware": describe(loader.device),
        "dtype": dtype_name(loader.dtype),
        "revision": arguments.revision,
        **loader.speed_flags,
        "versions": {name: version(name) for name in ("leanvlm", "torch", "transformers")},
    }
    journal = Journal(arguments.journal, setup)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs every start and stop
    say(f"loading {setup['model']}")
    if arguments.shape:
        config._attn_implementation = arguments.attn_implementation
    model = random_model(config, loader.device, loader.dtype) if arguments.shape else loader.load()
    contenders = [
        Contender("stock", stock_twin(model)),
        *(Contender(name, model, one) for name, one in settings.items()),
    ]
    results = Benchmark(contenders, workload, arguments.batch, arguments.new_tokens, say).run(arguments.rounds, journal)
    report = {**setup, "rounds": arguments.rounds, "weight_bytes": weight_bytes(model), "results": results}
    emit(json.dumps(report) if arguments.json else format_report(report))
