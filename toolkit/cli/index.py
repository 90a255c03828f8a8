"""Index images, folders and PDFs for search, with a vector for each band of a page."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from leanvlm.conversions.loading import GETTING_A_RETRIEVER

from ..processes import process_group
from ..retrieval.retriever import Retriever, update_index
from . import terminal
from .loading_flags import add_loading_flags, chosen_loader
from .options import SOME_FAILED, add_count, add_limit_flags, add_pruning_flags, pruning_choice
from .terminal import emit, one_line

ENCODING = ("chunks", "min_pixels", "max_pixels")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGES", help="images, PDFs, and folders of them")
    parser.add_argument("--model", help=f"a converted retrieval model (default: the index's). {GETTING_A_RETRIEVER}")
    parser.add_argument("--out", type=Path, required=True, metavar="INDEX", help="a new folder, or an index to update")
    for name in ENCODING:
        add_count(parser, f"--{name.replace('_', '-')}", meaning="default: the model's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_loading_flags(parser)
    add_pruning_flags(parser)
    add_limit_flags(parser, "image_pixels")


def run(arguments: Namespace) -> int:
    with process_group() as processes:
        retriever = Retriever(arguments.model, arguments.revision, chosen_loader(arguments, processes))
        encoding = {name: getattr(arguments, name) for name in ENCODING}
        result = update_index(arguments.out, arguments.pages, retriever, encoding, pruning_choice(arguments), terminal)
    if result is None:
        return 0
    summary = "{index}: {encoded} pages encoded, {unchanged} unchanged, {removed} removed".format(**result)
    emit(json.dumps(result) if arguments.json else f"{one_line(summary)}; {len(result['skipped'])} skipped")
    return SOME_FAILED if result["skipped"] else 0
