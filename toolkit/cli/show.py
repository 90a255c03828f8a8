"""Draw what was skipped, dropped, merged and kept of an image at each stage."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..conversions.loading import load_config
from ..evaluation.drawing import draw, panels
from ..files import require_apart, require_writable, staged_file
from .asking import add_asking_flags, answer
from .limit_flags import add_limit_flags, pixel_limit
from .loading_flags import chosen_source
from .options import pruning_files
from .terminal import emit, say

FORMATS = (".png", ".jpg", ".jpeg", ".webp")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="an image file")
    add_asking_flags(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: IMAGE-pruning.png in the current folder")
    add_limit_flags(parser, "image_pixels", "prompt_tokens")


def run(arguments: Namespace) -> None:
    out = arguments.out or Path(f"{Path(arguments.image).stem}-pruning.png")
    if out.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot draw to {out}. End its name in one of: {', '.join(FORMATS)}.")
    require_apart(out, "--out", [arguments.image], "image")
    require_apart(out, "--out", pruning_files(arguments))
    require_writable(out)
    if hasattr(load_config(chosen_source(arguments)), "query_num"):
        raise ValueError(
            "Each of this model's tokens sums up a whole slice, so it has no place in the picture. "
            "For the numbers, use ask --json."
        )
    with pixel_limit(arguments):
        done = answer([arguments.image], arguments)
    stages = panels(done.model, done.inputs, done.settings, done.report)
    height, width = stages[0].view.size
    aspect = done.images[0].width / done.images[0].height if done.model.config.tiled else width / height
    sheet = draw(stages, done.processor.image_processor, aspect, f"{arguments.question}  ->  {done.result['answer']}")
    with staged_file(out) as partial:
        sheet.save(partial)
    if arguments.json:
        emit(json.dumps({**done.result, "out": str(out), "stages": [panel.caption for panel in stages]}))
    say(f"wrote {out}")
