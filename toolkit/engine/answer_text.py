"""An answer's text as its tokens come, and whether they have fallen into a loop."""

from collections.abc import Collection

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# An empty table or a line of dots repeats too, but for less long.
LOOP_TOKENS, LOOP_REPEATS, LONGEST_PERIOD = 384, 5, 800
PERIODS = np.arange(1, LONGEST_PERIOD + 1)
LOOP_LENGTHS = np.maximum(LOOP_TOKENS, LOOP_REPEATS * PERIODS)


class TextStream:
    """Special tokens that are not `dropped` are markup, such as the tags between a table's cells."""

    def __init__(self, tokenizer: Tokenizer, dropped: Collection[int | None] = ()) -> None:
        self.tokenizer, self.dropped = tokenizer, dropped
        self._stream, self._waiting = DecodeStream(skip_special_tokens=False), list[int]()

    def step(self, token: int) -> str:
        """The text that this token completes."""
        if token in self.dropped:
            return ""
        self._waiting.append(token)
        try:
            piece = self._stream.step(self.tokenizer, token)
        except Exception:  # it has no narrower type. A stray byte has changed the text of those before it
            return self.flush()
        if piece:
            self._waiting = []
        return piece or ""

    def flush(self) -> str:
        """The text of the tokens that wait for the rest of a character."""
        waiting, self._waiting, self._stream = self._waiting, [], DecodeStream(skip_special_tokens=False)
        return self.tokenizer.decode(waiting, skip_special_tokens=False)


class LoopWatch:
    def __init__(self) -> None:
        self._earlier = np.full(LONGEST_PERIOD, -1)  # the last tokens, from the latest back
        self._matches = np.zeros(LONGEST_PERIOD, int)  # for each period, how many tokens in a row have kept to it

    def closes_loop(self, token: int) -> bool:
        self._matches = np.where(self._earlier == token, self._matches + 1, 0)
        self._earlier = np.append(token, self._earlier[:-1])
        return bool((self._matches + PERIODS >= LOOP_LENGTHS).any())
