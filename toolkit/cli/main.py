"""The entry point. Results go to stdout and progress to stderr; a user's mistake exits 2 with one line.

Nothing that this module imports may import torch or transformers, so that `--help` and a usage error are quick.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NoReturn

from . import command_flags, serve_flags
from .interrupts import INTERRUPTED, cleaning_up_on_signals
from .options import MISTAKE
from .terminal import drop_unwritable_output, one_line, say

FLAGS = {
    "ask": command_flags.add_ask_flags,
    "serve": serve_flags.add_serve_flags,
    "convert": command_flags.add_convert_flags,
    "bench": command_flags.add_bench_flags,
    "eval": command_flags.add_eval_flags,
    "tune": command_flags.add_tune_flags,
    "show": command_flags.add_show_flags,
    "mix": command_flags.add_mix_flags,
    "index": command_flags.add_index_flags,
    "search": command_flags.add_search_flags,
}
CLOSED_PIPE = 141  # as a shell reports a program that SIGPIPE ended


class OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: error: {one_line(message)}. See '{self.prog} --help'.\n")


def build_parser() -> ArgumentParser:
    parser = OneLineParser(prog="leanvlm", description="Visual-token pruning for vision-language models.")
    parser.add_argument("--version", action="version", version=version("leanvlm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags in FLAGS.items():
        # No abbreviations: a script that used one would break when a later flag starts the same way.
        add_flags(commands.add_parser(name, help=add_flags.__doc__, description=add_flags.__doc__, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None, import_package: Callable[[], object] | None = None) -> int:
    """The script gives `import_package`, as it has put that off."""
    try:
        return _import_and_run(build_parser().parse_args(argv), import_package)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return CLOSED_PIPE
    finally:
        drop_unwritable_output()


def _import_and_run(arguments: Namespace, import_package: Callable[[], object] | None) -> int:
    try:
        if import_package:  # first, to check the libraries' versions
            import_package()
        from .running import run
    except ImportError as error:
        say(f"leanvlm {arguments.command}: error: {error}")
        return MISTAKE
    with cleaning_up_on_signals():
        return run(arguments)
