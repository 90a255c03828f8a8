"""Ending quietly on Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """A termination raises `KeyboardInterrupt` in the block. So does Ctrl-C, unless it is ignored."""
    numbers = [signal.SIGTERM] if signal.getsignal(signal.SIGINT) is signal.SIG_IGN else [signal.SIGTERM, signal.SIGINT]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
