"""Ending quietly on Ctrl-C, at any moment of the command.

Python imports the package before the command's `main` can run. So the package imports this module first.
A program that only imports leanvlm keeps its own handling of signals.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from .invocation import looks_like_the_command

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


if looks_like_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit_at_once)
