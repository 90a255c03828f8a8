"""The sampling options as transformers' logits processors, in transformers' order."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from transformers import (
    LogitsProcessorList,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


def logits_processors(
    do_sample: bool,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
    banned: list[list[int]] | None,
) -> LogitsProcessorList:
    """The last three cannot change a greedy choice. They are made all the same, which checks their values."""
    processors, warpers = LogitsProcessorList(), []
    if repetition_penalty not in (None, 1):
        processors.append(RepetitionPenaltyLogitsProcessor(_number("repetition_penalty", repetition_penalty)))
    if banned:
        processors.append(NoBadWordsLogitsProcessor(banned))
    if temperature not in (None, 1) and (do_sample or temperature != 0):
        warpers.append(TemperatureLogitsWarper(_number("temperature", temperature)))
    if top_k not in (None, 0):
        warpers.append(TopKLogitsWarper(top_k))
    if top_p not in (None, 1):
        warpers.append(TopPLogitsWarper(_number("top_p", top_p)))
    processors.extend(warpers if do_sample else ())
    return processors


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not abs(float(value)) < float("inf"):
        raise ValueError(f"{name} must be a finite number; got {value!r}.")
    return float(value)


def banned_ids(
    tokenizer: Any, vocabulary: int, words: Sequence[str] | None, ids: Sequence[Sequence[int]] | None
) -> list[list[int]] | None:
    """Words are banned as given and in title case, with and without a leading space."""
    if words is not None and ids is not None:
        raise ValueError("Give either bad_words or bad_words_ids, not both.")
    if words is not None:
        if isinstance(words, str) or not all(isinstance(word, str) and word.strip() for word in words):
            raise ValueError(f"bad_words must be a list of strings that are not blank; got {words!r}.")
        bare = [form for word in words for form in (word, word.title(), word.lstrip(), word.lstrip().title())]
        forms = dict.fromkeys(space + form for form in bare for space in ("", " "))
        return [tokenizer.encode(form, add_special_tokens=False) for form in forms]
    if ids is not None and not all(_are_ids(one, vocabulary) for one in ids):
        raise ValueError(f"bad_words_ids must be a list of lists of ids from 0 to {vocabulary - 1}; got {ids!r}.")
    return None if ids is None else [list(one) for one in ids]


def _are_ids(value: Any, vocabulary: int) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(one in range(vocabulary) for one in value)
