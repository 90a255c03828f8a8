"""Following each answer of a batch as it comes: its text so far, and its own end."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Literal

import torch

from .answer_text import LoopWatch, TextStream
from .logprobs import TokenLogprob, field_confidences
from .options import RequestOptions
from .thoughts import Thought
from .tool_replies import TextReader, ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
StopReason = Literal["repetition", "context"]  # what cut an answer, if not its limit


class Completion:
    """One request's answer. The callbacks run on the thread that generates, and must not raise.

    Args:
        on_text: Gets the text in pieces, which join to `text`.
        on_finish: Called as soon as this answer is whole or has a `fault`, though its batch goes on.
        on_scores: Gets the model's scores for each token that the engine's own loop chooses.
        on_reasoning: Gets the thought in pieces, which join to `reasoning`.

    Attributes:
        others: The further answers, if its options ask for `n` of them. They have no callbacks unless given some.
    """

    def __init__(
        self,
        options: RequestOptions | None = None,
        on_text: Callable[[str], object] | None = None,
        on_finish: Callable[["Completion"], object] | None = None,
        on_scores: Callable[[torch.Tensor], object] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
    ) -> None:
        self.on_scores, self.on_reasoning = on_scores, on_reasoning
        self.options, self.on_text, self.on_finish = options or RequestOptions(), on_text, on_finish
        self.seed = self.options.seed or 0
        if self.options.temperature and self.options.seed is None:
            self.seed = int(torch.randint(2**62, ()))
        self.others = [Completion(replace(self.options, n=1, seed=self.seed + n)) for n in range(1, self.options.n)]
        self.text, self.reasoning, self.prompt_tokens, self.is_cancelled = "", "", 0, False
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.tool_calls: list[ToolCall] = []
        self.confidence: dict[str, float] = {}
        self.thought: Thought | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: StopReason | None = None
        self.fault: Exception | None = None
        self.first_token_time: float | None = None  # by `perf_counter`
        self._sent = ""
        self._scores: torch.Tensor | None = None
        self._allowed: torch.Tensor | None = None

    @property
    def is_done(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None

    @property
    def answer_ids(self) -> list[int]:
        """Its tokens after any thought."""
        start = self.thought.answer_start(self.token_ids) if self.thought else 0
        return [] if start is None else self.token_ids[start:]

    def cancel(self) -> None:
        """From any thread. No callback follows, and the request leaves its batch at the next step."""
        for one in (self, *self.others):
            one.is_cancelled = True

    def start(
        self,
        stream: TextStream,
        ends: Collection[int],
        limit: int | None,
        prompt_tokens: int,
        room: int | None = None,
        thought: Thought | None = None,
        new_reader: Callable[[], TextReader] = TextReader,
    ) -> None:
        """`room` is how many tokens the context has left."""
        self._stream, self._ends, self.prompt_tokens, self._room = stream, ends, prompt_tokens, room
        self.limit, self.thought, self._new_reader = min(filter(None, (limit, room)), default=None), thought, new_reader
        self.restart()

    def restart(self) -> None:
        """After a failed call of `generate`. It then sends only the text that is new."""
        self._stream.flush()
        self.token_ids, self.logprobs, self._loop, self._reader = [], [], LoopWatch(), self._new_reader()
        self._decoded = self._read = self._shown = self._thought_text = ""
        self._is_thinking, self._choices = bool(self.thought and self.thought.is_open), list[tuple[int, float]]()

    def note_scores(self, scores: torch.Tensor) -> None:
        """The model's own, for the token that comes next."""
        self._scores = scores if self.options.logprobs else None

    def note_allowed(self, scores: torch.Tensor) -> None:
        """Those that a schema leaves."""
        self._allowed = scores

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.is_done:
                return
            self.first_token_time = self.first_token_time or perf_counter()
            self.token_ids.append(token)
            has_stopped = self._take(token)
            self._record(token)
            if has_stopped or token in self._ends:
                self.finish("stop")
            elif not (self.options.allow_repetition or self.options.ignore_eos) and self._loop.closes_loop(token):
                self.finish("length", "repetition")
            elif len(self.token_ids) == self.limit:
                self.finish("length", "context" if self.limit == self._room else None)
            elif self.on_text:
                self._show(self._settled_text())

    def _take(self, token: int) -> bool:
        """Whether it completes a stop string."""
        if self.thought and token == self.thought.start and len(self.token_ids) == 1:
            self._is_thinking = True
        elif self.thought and self._is_thinking and token == self.thought.end:
            self._add(self._stream.flush())
            self._is_thinking = False
        else:
            return self._add(self._stream.step(token))
        return False

    def _record(self, token: int) -> None:
        if self._scores is not None:
            self.logprobs.append(
                TokenLogprob.of(self._stream.tokenizer, self._scores, token, self.options.top_logprobs)
            )
        if self._allowed is not None and self._decoded:
            self._choices.append((len(self._decoded), float(self._allowed[token] - self._allowed.logsumexp(0))))
        self._scores = self._allowed = None

    def finish(self, reason: FinishReason, cut_by: StopReason | None = None) -> None:
        if self.is_done:
            return
        if self._add(self._stream.flush()):
            reason, cut_by = "stop", None
        answer = self._decoded.rstrip()
        self._reader.feed(answer[len(self._read) :])
        text, calls = self._reader.finish(answer)
        self.finish_reason, self.stop_reason = "tool_calls" if calls and reason == "stop" else reason, cut_by
        self.text, self.tool_calls = text.rstrip(), calls if self.options.parallel_tool_calls else calls[:1]
        self.confidence = {} if self.options.schema is None else field_confidences(self.text, self._choices)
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
        if self._is_thinking:
            self._think(piece)
            return False
        known, text = len(self._decoded), self._decoded + piece
        text = text if self.options.continue_final_message else text.lstrip()
        stops = self.options.stop if len(self.token_ids) > self.options.min_tokens else ()
        places = (text.find(stop, max(0, known - len(stop) + 1)) for stop in stops)
        place = min((place for place in places if place >= 0), default=None)
        self._decoded = text[:place]
        return place is not None

    def _think(self, piece: str) -> None:
        self._thought_text += piece
        if new := self._thought_text.strip()[len(self.reasoning) :]:
            self.reasoning += new
            if self.on_reasoning:
                self.on_reasoning(new)

    def _show(self, answer: str) -> None:
        """Send what is text of the answer so far."""
        if len(answer) > len(self._read):
            self._shown, self._read = self._shown + self._reader.feed(answer[len(self._read) :]), answer
            self._send(self._shown.rstrip())

    def _settled_text(self) -> str:
        """What may yet turn out to be a stop string or the answer's last whitespace has to wait."""
        text = self._decoded
        held = (size for stop in self.options.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(held, default=0)].rstrip()

    def _send(self, text: str) -> None:
        if self.on_text and len(text) > len(self._sent):
            piece, self._sent = text[len(self._sent) :], text
            self.on_text(piece)
