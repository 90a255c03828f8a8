"""Answer a question about one or more images."""

import json
from argparse import ArgumentParser, Namespace

from .asking import add_asking_flags, answer
from .options import say


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files")
    add_asking_flags(parser)


def run(arguments: Namespace) -> None:
    result = answer(arguments.images, arguments).result
    if arguments.json:
        print(json.dumps(result))
    say(
        "{tokens_kept} of {visual_tokens} visual tokens kept to the last layer, {keep:.0%} on average; "
        "the tower ran on {tower_keep:.0%} of the patches; "
        "first token after {time_to_first_token:.2f} s ({device}, {dtype})".format(**result)
    )
