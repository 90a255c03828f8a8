"""Time the stock model beside pruned ones."""

import json
import os
from argparse import ArgumentParser, Namespace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from ..conversions.loading import load, load_config, load_processor
from ..evaluation.benchmark import Benchmark
from ..evaluation.journal import Journal
from ..evaluation.naming import named_settings
from ..evaluation.shapes import SHAPES, random_model
from ..evaluation.timing import Contender, stock_twin
from ..evaluation.workloads import chat_workload, synthetic_workload, visual_tokens
from ..hardware import describe, dtype_name, pick_device, pick_dtype
from ..processors.image_reading import read_image
from .bench_table import format_report
from .limit_flags import add_limit_flags, pixel_limit
from .options import (
    DEFAULT_MODEL,
    add_hardware_flags,
    add_pruning_flags,
    listed_settings,
    positive_integer,
    say,
)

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
    add_hardware_flags(parser)
    add_pruning_flags(parser, several=True)
    add_limit_flags(parser, "image_pixels")


def run(arguments: Namespace) -> None:
    with pixel_limit(arguments):
        _measure(arguments)


def _measure(arguments: Namespace) -> None:
    if arguments.shape and arguments.question:
        raise ValueError("A shape has no tokenizer, so it cannot read --question. Leave it out, or give --model.")
    image = read_image(arguments.image or str(files("leanvlm") / "sample.png"))
    if arguments.shape and not arguments.image:
        image = image.resize(SHAPES[arguments.shape].image_size or image.size)
    device = pick_device(arguments.device)
    config = SHAPES[arguments.shape].config() if arguments.shape else load_config(arguments.model)
    dtype = pick_dtype(device, config.dtype, arguments.dtype)
    settings = named_settings(config, listed_settings(config, arguments) or [config.pruning_settings()])
    if arguments.shape:
        workload = synthetic_workload(config, image)
    else:
        workload = chat_workload(load_processor(arguments.model), image, arguments.question or DEFAULT_QUESTION)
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
        "hardware": describe(device),
        "dtype": dtype_name(dtype),
        "versions": {name: version(name) for name in ("leanvlm", "torch", "transformers")},
    }
    journal = Journal(arguments.journal, setup)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs every start and stop
    say(f"loading {setup['model']}")
    model = (
        random_model(config, device, dtype)
        if arguments.shape
        else load(arguments.model, dtype=dtype, device_map=device)
    )
    contenders = [
        Contender("stock", stock_twin(model)),
        *(Contender(name, model, one) for name, one in settings.items()),
    ]
    results = Benchmark(contenders, workload, arguments.batch, arguments.new_tokens, say).run(arguments.rounds, journal)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    report = {**setup, "rounds": arguments.rounds, "weight_bytes": weight_bytes, "results": results}
    print(json.dumps(report) if arguments.json else format_report(report))
