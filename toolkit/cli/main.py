"""The entry point. Results go to stdout and progress to stderr; a user's mistake exits 2 with one line."""

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import NoReturn

from transformers.utils import logging

from leanvlm.conversions.staging import needing_space

from ..hardware import cause_of, is_out_of_memory
from ..interrupts import INTERRUPTED, cleaning_up_on_signals
from . import ask, bench, convert, evaluate, index, mix, search, show, tune
from .options import MISTAKE, pixel_limit
from .terminal import drop_unwritable_output, one_line, say

MODULES = ask, convert, bench, evaluate, tune, show, mix, index, search
COMMANDS = {"eval" if one is evaluate else one.__name__.rpartition(".")[2]: one for one in MODULES}
CLOSED_PIPE = 141  # as a shell reports a program that SIGPIPE ended


class OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: error: {one_line(message)}. See '{self.prog} --help'.\n")


def build_parser() -> ArgumentParser:
    parser = OneLineParser(prog="leanvlm", description="Visual-token pruning for vision-language models.")
    parser.add_argument("--version", action="version", version=version("leanvlm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        # No abbreviations: a script that used one would break when a later flag starts the same way.
        module.add_flags(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    return parser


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


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with cleaning_up_on_signals():
            return _run(build_parser().parse_args(argv))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return CLOSED_PIPE
    finally:
        drop_unwritable_output()


def _run(arguments: Namespace) -> int:
    try:
        with _command_line_manners(), needing_space("a file"), pixel_limit(arguments):
            return COMMANDS[arguments.command].run(arguments) or 0
    except BrokenPipeError:
        raise
    except Exception as error:
        if not isinstance(error, ValueError | OSError | ImportError) and not is_out_of_memory(error):
            raise
        say(f"leanvlm {arguments.command}: error: {cause_of(error)}")
        return MISTAKE
