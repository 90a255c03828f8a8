"""How sure the model was: of each token, and of each field of an answer in JSON."""

import json
from collections.abc import Iterator, Sequence
from math import exp
from typing import NamedTuple, Self

from tokenizers import Tokenizer
from torch import Tensor

from ..storage.files import Json

LEAST = -9999.0  # stands for minus infinity, which JSON lacks


class TokenLogprob(NamedTuple):
    """By the model's own scores, before any bias, penalty, schema or temperature."""

    token_id: int
    token: str
    logprob: float
    top: Sequence["TokenLogprob"] = ()  # the likeliest tokens in its place

    @classmethod
    def of(cls, tokenizer: Tokenizer, scores: Tensor, token: int, top: int) -> Self:
        logprobs = scores.float().log_softmax(0).nan_to_num(LEAST, neginf=LEAST)
        values, ids = (part.tolist() for part in logprobs.topk(min(top, len(logprobs))))
        likeliest = [cls(one, _spelling(tokenizer, one), value) for one, value in zip(ids, values, strict=True)]
        return cls(token, _spelling(tokenizer, token), float(logprobs[token]), likeliest)

    def to_dict(self) -> Json:
        """As in OpenAI's API. A token that is only a part of a character has no `bytes`."""
        return self._entry() | {"top_logprobs": [one._entry() for one in self.top]}

    def _entry(self) -> Json:
        encoded = None if "\ufffd" in self.token else [*self.token.encode()]
        return {"token": self.token, "logprob": self.logprob, "bytes": encoded}


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    """As within a text: some decoders strip a first token's space."""
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    return once if "\ufffd" in once else twice[len(once) :]


def field_confidences(answer: str, tokens: Sequence[tuple[int, float]]) -> dict[str, float]:
    """For each property of an object, the probability of the tokens that spell its value. Empty for other answers.

    Args:
        tokens: For each, the length of the text up to its end, and its log-probability among those that were allowed.
    """
    starts = [0, *(end for end, _ in tokens)]

    def probability(first: int, end: int) -> float:
        own = zip(starts, tokens, strict=False)
        return exp(sum(logprob for start, (stop, logprob) in own if start < end and max(stop, start + 1) > first))

    try:
        is_object = isinstance(json.loads(answer), dict)
        return {name: round(probability(*span), 4) for name, span in _value_spans(answer)} if is_object else {}
    except (ValueError, RecursionError):
        return {}


def _value_spans(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Of a valid object. A number's span has the character after it, since the model chose to end it there."""
    decode, end = json.JSONDecoder().raw_decode, text.index("{")
    while (start := text.find('"', end)) >= 0:
        name, end = decode(text, start)
        start = len(text) - len(text[end:].lstrip().removeprefix(":").lstrip())
        value, end = decode(text, start)
        yield name, (start, end + isinstance(value, int | float))
