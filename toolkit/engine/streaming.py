"""Passing on an answer's text as it comes."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from .completions import Completion
from .options import RequestOptions

Result = TypeVar("Result")


def stream_text(options: RequestOptions, generate: Callable[[Completion], Result]) -> Generator[str, None, Result]:
    """Run `generate` on a thread, yield its text, and return its result. Closing the generator stops it."""
    pieces = SimpleQueue[str | None]()
    completion = Completion(options, pieces.put)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate, completion)
        result.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from iter(pieces.get, None)
        finally:
            completion.cancel()
    return result.result()
