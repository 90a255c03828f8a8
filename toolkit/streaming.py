"""Passing on tokens, text and progress as they come."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any, Protocol, TypeVar

from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList, TextStreamer

Result = TypeVar("Result")


class Reporter(Protocol):
    """Where long work says how it goes."""

    def say(self, *lines: str) -> None: ...

    def progress_bar(self, title: str, unit: str, **options: Any) -> tqdm: ...


class AnswerStreamer(TextStreamer):
    """Gives `on_text` the answer in pieces, without the space that many models start it with."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], object], ending: str = "") -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text, self.ending, self.started = on_text, ending, False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.started else text.lstrip()
        self.started = self.started or bool(text)
        self.on_text(text + self.ending * stream_end)


class Cancelled(StoppingCriteria):
    """Stops all rows once `event` is set."""

    def __init__(self, event: Event) -> None:
        self.event = event

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), self.event.is_set()).bool()


def stream_text(
    tokenizer: PreTrainedTokenizerBase, generate: Callable[..., list[Result]]
) -> Generator[str, None, Result]:
    """Run `generate` on a thread, yield its text, and return its only result. Closing the generator stops it."""
    pieces, closed, held = SimpleQueue[str | None](), Event(), ""
    stops = StoppingCriteriaList([Cancelled(closed)])
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate, streamer=AnswerStreamer(tokenizer, pieces.put), stopping_criteria=stops)
        result.add_done_callback(lambda _: pieces.put(None))
        try:
            for piece in iter(pieces.get, None):
                held += piece
                if text := held.rstrip():  # whitespace waits, since an answer does not end with it
                    held = held[len(text) :]
                    yield text
        finally:
            closed.set()
    return result.result()[0]
