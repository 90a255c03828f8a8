"""The entry point. Results go to stdout and progress to stderr; a user's mistake exits 2 with one line."""

import os
import signal
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import NoReturn

from transformers.utils import logging

from ..answering.batching import is_out_of_memory
from . import ask, bench, convert, evaluate, index, mix, search, show, tune
from .options import MISTAKE, say

COMMANDS = {
    "ask": ask,
    "convert": convert,
    "bench": bench,
    "eval": evaluate,
    "tune": tune,
    "show": show,
    "mix": mix,
    "index": index,
    "search": search,
}
INTERRUPTED = 130
OUT_OF_MEMORY = "Memory ran out. Give less input, prune more, or take a smaller model."


class OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: error: {message}. See '{self.prog} --help'.\n")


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
    """Quieten transformers, unless TRANSFORMERS_VERBOSITY is set, and let a termination clean up as Ctrl-C does."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with _command_line_manners():
            return COMMANDS[arguments.command].run(arguments) or 0
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        if not isinstance(error, ValueError | OSError | ImportError) and not is_out_of_memory(error):
            raise
        message = f"{OUT_OF_MEMORY} {error}" if is_out_of_memory(error) else str(error)
        say(f"leanvlm {arguments.command}: error: {' '.join(message.split())}")
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
