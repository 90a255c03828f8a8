"""The loop: merge the variants' distributions, choose one token for each sequence, and give it to every variant."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .distributions import Merger


class Reader(Protocol):
    """A model that has the variants before it. Both methods give logits (variants, sequences, vocabulary)."""

    def start(self) -> Tensor: ...

    def step(self, tokens: Tensor) -> Tensor: ...


class Step(NamedTuple):
    ids: Tensor  # (sequences, length), variant 0 and the output so far
    merged: Tensor  # (sequences, vocabulary), log-probabilities
    scores: Tensor  # the same after the logits processors


@dataclass(frozen=True)
class Decoder:
    """`process` and `is_done` are called like transformers' logits processors and stopping criteria."""

    merge: Merger
    process: Callable[[Tensor, Tensor], Tensor]
    is_done: Callable[[Tensor, Tensor], Tensor]
    do_sample: bool
    pad: int | None  # follows a sequence's end
    streamer: Any = None

    def steps(self, reader: Reader, ids: Tensor) -> Iterator[Step]:
        """Continue `ids`, which holds variant 0 once for each sequence, until every sequence is done."""
        logits, done = reader.start(), torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        while True:
            merged = self.merge(logits).to(ids.device)
            scores = self.process(ids, merged)
            tokens = scores.softmax(-1).multinomial(1)[:, 0] if self.do_sample else scores.argmax(-1)
            if self.pad is not None:
                tokens = tokens.masked_fill(done, self.pad)
            ids = torch.cat([ids, tokens[:, None]], 1)
            if self.streamer is not None:
                self.streamer.put(tokens.cpu())
            yield Step(ids, merged, scores)
            done |= self.is_done(ids, scores)
            if done.all():
                return
            logits = reader.step(tokens)


@contextmanager
def streaming(streamer: Any, sequences: int) -> Iterator[None]:
    """Streamers take their first value for the prompt, so they get an empty one. An error ends the stream too."""
    if streamer is None:
        yield
        return
    try:
        streamer.put(torch.zeros(sequences, 0, dtype=torch.long))
        yield
    finally:
        streamer.end()
