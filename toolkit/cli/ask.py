"""Answer a question about images or, for a model that hears, audio clips."""

import json
import os
from argparse import ArgumentParser, Namespace

from PIL import Image

from .asking import add_asking_flags, answer
from .options import say


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files").required = False
    add_asking_flags(parser, needs_question=False)
    parser.add_argument("--audio", action="append", default=[], metavar="CLIP", help="an audio file; may be repeated")
    parser.usage = "%(prog)s [options] IMAGE... QUESTION\n       %(prog)s [options] --audio CLIP [IMAGE...] [QUESTION]"


def run(arguments: Namespace) -> None:
    images = _settle_question(arguments)
    result = answer(images, arguments, arguments.audio).result
    if arguments.json:
        print(json.dumps(result))
    say(
        "{tokens_kept} of {visual_tokens} visual tokens kept to the last layer, {keep:.0%} on average; "
        "the tower ran on {tower_keep:.0%} of the patches; "
        "first token after {time_to_first_token:.2f} s ({device}, {dtype})".format(**result)
    )
    if arguments.audio:
        say("{audio_tokens} audio tokens, {audio_keep:.0%} kept on average".format(**result))


def _settle_question(arguments: Namespace) -> list[str]:
    """The images. With a clip, which can be the question, the last word is an image if it names a file."""
    words = [*(arguments.images or ()), *(() if arguments.question is None else [arguments.question])]
    if not arguments.audio and len(words) < 2:
        raise ValueError("The following arguments are required: QUESTION, after one or more images.")
    is_spoken = arguments.audio and (not words or _names_an_image(words[-1]))
    arguments.question = "" if is_spoken else words.pop()
    return words


def _names_an_image(word: str) -> bool:
    """Also a mistyped name, which must not pass for a question."""
    looks_so = " " not in word and word.lower().endswith(tuple(Image.registered_extensions()))
    return looks_so or os.path.isfile(word)  # noqa: PTH113 - Path raises on long text
