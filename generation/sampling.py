"""The decoding loop over merged distributions, and its logits processors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Protocol

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from ..utils.checks import InputError, as_input_error
from .distributions import Merger


@as_input_error("A sampling option is out of range")
def logits_processors(
    do_sample: bool,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
    banned: list[list[int]] | None,
) -> LogitsProcessorList:
    """Temperature, top-k and top-p are built even for greedy decoding, which validates their values."""
    processors, warpers = LogitsProcessorList(), []
    if repetition_penalty not in (None, 1):
        penalty = _number("repetition_penalty", repetition_penalty)
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
    if banned:
        processors.append(transformers.NoBadWordsLogitsProcessor(banned))
    if temperature not in (None, 1) and (do_sample or temperature != 0):
        warpers.append(transformers.TemperatureLogitsWarper(_number("temperature", temperature)))
    if top_k not in (None, 0):
        warpers.append(transformers.TopKLogitsWarper(top_k))
    if top_p not in (None, 1):
        warpers.append(transformers.TopPLogitsWarper(_number("top_p", top_p)))
    processors.extend(warpers if do_sample else ())
    return processors


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real) or not abs(float(value)) < float("inf"):
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    return float(value)


def banned_ids(
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: int,
    words: Sequence[str] | None,
    ids: Sequence[Sequence[int]] | None,
) -> list[list[int]] | None:
    """Words are banned as given and in title case, with and without a leading space."""
    if words is not None and ids is not None:
        raise InputError("Give either bad_words or bad_words_ids, not both.")
    if words is not None:
        if isinstance(words, str) or not all(isinstance(word, str) and word.strip() for word in words):
            raise InputError(f"bad_words must be a list of strings that are not blank; got {words!r}.")
        bare = [form for word in words for form in (word, word.title(), word.lstrip(), word.lstrip().title())]
        forms = dict.fromkeys(space + form for form in bare for space in ("", " "))
        return [tokenizer.encode(form, add_special_tokens=False) for form in forms]
    if ids is not None and not all(_are_ids(one, vocabulary) for one in ids):
        raise InputError(f"bad_words_ids must be a list of lists of ids from 0 to {vocabulary - 1}; got {ids!r}.")
    return None if ids is None else [list(one) for one in ids]


def _are_ids(value: object, vocabulary: int) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(one in range(vocabulary) for one in value)


class Reader(Protocol):
    """Runs the variants: `start` prefills and `step` decodes. Both give logits (variants, sequences, vocabulary)."""

    def start(self) -> Tensor: ...

    def step(self, tokens: Tensor) -> Tensor: ...


class DecodeStep(NamedTuple):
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
    streamer: BaseStreamer | None = None

    def steps(self, reader: Reader, ids: Tensor) -> Iterator[DecodeStep]:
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
            yield DecodeStep(ids, merged, scores)
            done |= self.is_done(ids, scores)
            if done.all():
                return
            logits = reader.step(tokens)


@contextmanager
def streaming(streamer: BaseStreamer | None, sequences: int) -> Iterator[None]:
    """Streamers treat their first value as the prompt, so they get an empty one. An error also ends the stream."""
    if streamer is None:
        yield
        return
    try:
        streamer.put(torch.zeros(sequences, 0, dtype=torch.long))
        yield
    finally:
        streamer.end()
