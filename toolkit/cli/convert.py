"""Write a Hub repository that prunes where leanvlm is not installed."""

import json
from argparse import ArgumentParser, Namespace

from ..conversions.loading import load_config
from ..conversions.repository import convert
from .options import add_pruning_flags, chosen_settings


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a Hub id or a folder, stock or converted")
    parser.add_argument("out", metavar="OUT", help="the new folder")
    parser.add_argument("--force", action="store_true", help="replace OUT and all that it holds")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_pruning_flags(parser)


def run(arguments: Namespace) -> None:
    settings = chosen_settings(load_config(arguments.source), arguments)
    out = convert(arguments.source, arguments.out, settings, force=arguments.force)
    print(json.dumps({"out": str(out), "pruning": settings.to_dict()}) if arguments.json else out)
