"""Ending quietly on Ctrl-C, at any moment of the command.

The command imports the package, which takes seconds, before `main` can run. So the package imports this module first.
A program that only imports leanvlm keeps its own handling of signals.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INTERRUPTED = 130


def _exit_at_once(*_: object) -> None:
    """Before and after a command's work, there is nothing to clean up."""
    os._exit(INTERRUPTED)


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """Ctrl-C and a termination raise `KeyboardInterrupt` in the block."""
    numbers = [signal.SIGTERM, *[signal.SIGINT] * (signal.getsignal(signal.SIGINT) is _exit_at_once)]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_the_command() -> bool:
    """Python was given the script `leanvlm`, or `-m leanvlm`."""
    program = sys.orig_argv[-len(sys.argv) :][:1]
    return any(Path(name).name in ("leanvlm", "leanvlm.exe", "-mleanvlm") for name in program)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit_at_once)
