"""Decoding a request's files in a thread, while the accelerator works on earlier requests."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Reading(Generic[Result]):
    """Without `threads`, nothing is read before it is needed."""

    def __init__(self, read: Callable[[], Result], threads: Executor | None) -> None:
        self.read, self.threads = read, threads
        self._started: Future[Result] | None = None

    def start(self) -> None:
        if self.threads is not None:
            self._started, self.threads = self.threads.submit(self.read), None

    def result(self) -> Result:
        """The pixels are not held any longer."""
        started, self._started, self.threads = self._started, None, None
        return self.read() if started is None else started.result()
