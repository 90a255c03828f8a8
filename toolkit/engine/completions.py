"""Following each answer of a batch as it comes: its text so far, and its own end."""

from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import Literal

import torch

from .answer_text import LoopWatch, TextStream
from .options import RequestOptions

StopReason = Literal["repetition", "context"]  # what cut an answer, if not its limit


class Completion:
    """One request's answer. The callbacks run on the thread that generates, and must not raise.

    Args:
        on_text: Gets the text in pieces, which join to `text`.
        on_finish: Called as soon as this answer is whole or has a `fault`, though its batch goes on.
        on_scores: Gets the model's scores for each token that the engine's own loop chooses.
    """

    def __init__(
        self,
        options: RequestOptions | None = None,
        on_text: Callable[[str], object] | None = None,
        on_finish: Callable[["Completion"], object] | None = None,
        on_scores: Callable[[torch.Tensor], object] | None = None,
    ) -> None:
        self.on_scores = on_scores
        self.options, self.on_text, self.on_finish = options or RequestOptions(), on_text, on_finish
        self.seed = self.options.seed or 0
        if self.options.temperature and self.options.seed is None:
            self.seed = int(torch.randint(2**62, ()))
        self.text, self.prompt_tokens, self.is_cancelled = "", 0, False
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_reason: StopReason | None = None
        self.fault: Exception | None = None
        self.first_token_time: float | None = None  # by `perf_counter`
        self._sent = ""

    @property
    def is_done(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None

    def cancel(self) -> None:
        """From any thread. No callback follows, and the request leaves its batch at the next step."""
        self.is_cancelled = True

    def start(
        self, stream: TextStream, ends: Collection[int], limit: int | None, prompt_tokens: int, room: int | None = None
    ) -> None:
        """`room` is how many tokens the context has left."""
        self._stream, self._ends, self.prompt_tokens, self._room = stream, ends, prompt_tokens, room
        self.limit = min(filter(None, (limit, room)), default=None)
        self.restart()

    def restart(self) -> None:
        """After a failed call of `generate`. It then sends only the text that is new."""
        self._stream.flush()
        self.token_ids, self._decoded, self._loop = [], "", LoopWatch()

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.is_done:
                return
            self.first_token_time = self.first_token_time or perf_counter()
            self.token_ids.append(token)
            has_stopped = self._add(self._stream.step(token))
            if has_stopped or token in self._ends:
                self.finish("stop")
            elif not self.options.allow_repetition and self._loop.closes_loop(token):
                self.finish("length", "repetition")
            elif len(self.token_ids) == self.limit:
                self.finish("length", "context" if self.limit == self._room else None)
            elif self.on_text:
                self._send(self._settled_text())

    def finish(self, reason: Literal["stop", "length"], cut_by: StopReason | None = None) -> None:
        if self.is_done:
            return
        self.finish_reason, self.stop_reason = reason, cut_by
        if self._add(self._stream.flush()):
            self.finish_reason, self.stop_reason = "stop", None
        self.text = self._decoded.rstrip()
        if self.text.startswith(self._sent):
            self._send(self.text)
        else:  # rounding has tipped a near-tie
            self.fault = RuntimeError("The answer changed when its batch had to be run again. Repeat the request.")
        if self.on_finish:
            self.on_finish(self)

    def fail(self, fault: Exception) -> None:
        self.fault = fault
        if not self.is_done:
            self.finish_reason = "stop"
            if self.on_finish:
                self.on_finish(self)

    def _add(self, piece: str) -> bool:
        """Whether it completes a stop string. The text then ends before that."""
        known, text = len(self._decoded), (self._decoded + piece).lstrip()
        places = (text.find(stop, max(0, known - len(stop))) for stop in self.options.stop)
        place = min((place for place in places if place >= 0), default=None)
        self._decoded = text[:place]
        return place is not None

    def _settled_text(self) -> str:
        """What may yet turn out to be a stop string or the answer's last whitespace has to wait."""
        text = self._decoded
        held = (size for stop in self.options.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(held, default=0)].rstrip()

    def _send(self, text: str) -> None:
        if self.on_text and len(text) > len(self._sent):
            piece, self._sent = text[len(self._sent) :], text
            self.on_text(piece)
