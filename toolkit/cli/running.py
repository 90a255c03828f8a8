"""Running a parsed command. Importing this takes seconds."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from accelerate.utils import convert_file_size_to_int
from PIL import Image
from transformers.utils import logging

from leanvlm.utils.checks import InputError

from ..runtime.hardware import cause_of, is_out_of_memory
from ..storage.staging import needing_space
from . import ask, bench, convert, evaluate, index, mix, search, serve, show, tune
from .options import EXAMPLE_MEMORY, MISTAKE, Place
from .terminal import say

MODULES = ask, serve, convert, bench, evaluate, tune, show, mix, index, search
COMMANDS = {"eval" if one is evaluate else one.__name__.rpartition(".")[2]: one for one in MODULES}


def run(arguments: Namespace) -> int:
    try:
        if getattr(arguments, "max_memory", None):
            arguments.max_memory = _in_bytes(arguments.max_memory)
        with _command_line_manners(), needing_space("a file"), _pixel_limit(arguments):
            return COMMANDS[arguments.command].run(arguments) or 0
    except BrokenPipeError:
        raise
    except Exception as error:
        if not isinstance(error, InputError | OSError | ImportError) and not is_out_of_memory(error):
            raise
        say(f"leanvlm {arguments.command}: error: {cause_of(error)}")
        return MISTAKE


def _in_bytes(sizes: Mapping[Place, str]) -> dict[Place, int]:
    try:
        return {place: convert_file_size_to_int(size) for place, size in sizes.items()}
    except ValueError:
        given = ", ".join(map(repr, sizes.values()))
        raise InputError(f"--max-memory takes sizes with a unit, such as {EXAMPLE_MEMORY}; got {given}.") from None


@contextmanager
def _command_line_manners() -> Iterator[None]:
    """Quieten transformers, unless TRANSFORMERS_VERBOSITY is set, and print each warning as one line."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {' '.join(str(message).split())}")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _pixel_limit(arguments: Namespace) -> Iterator[None]:
    """Pillow takes this limit only as a setting of its own, which also holds within the processors."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = getattr(arguments, "max_image_pixels", None) or before
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
