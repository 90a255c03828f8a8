"""When a reply counts as right, and the prompts that get replies short enough to judge."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

SHORT_ANSWER = (
    "Answer with as few words as possible, a number without units if it is one.\nQuestion: {question}\nShort answer:"
)
TOLERANCE = 0.05
NUMBER = re.compile(r"([-+]?)[$€£¥]?\s*(\d{1,3}(?:[ ,]\d{3})+|\d*)(\.\d+)?\s*%?")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").split())


def _bare(text: str) -> str:
    """Without case, and without the full stop that ends a sentence."""
    return _folded(text).rstrip(". ")


def yes_or_no(text: str) -> str | None:
    found = re.search(r"\b(yes|no)\b", text.casefold())
    return found[1] if found else None


def as_number(text: str) -> float | None:
    found = NUMBER.fullmatch(_bare(text))
    if not found or not (found[2] or found[3]):
        return None
    return float(found[1] + re.sub("[ ,]", "", found[2]) + (found[3] or ""))


def same_yes_or_no(reply: str, answer: str) -> bool:
    return yes_or_no(reply) is not None and yes_or_no(reply) == yes_or_no(answer)


def contains(reply: str, answer: str) -> bool:
    """Punctuation and spaces may differ or be missing, except that digits apart are not digits together."""
    parts = re.findall(r"\d+|[^\W_]", _folded(answer))
    if not parts:
        return False
    pattern = parts[0]
    for earlier, part in pairwise(parts):
        pattern += (r"[\W_]+" if earlier.isdigit() and part.isdigit() else r"[\W_]*") + part
    before = r"(?<!\d)(?<!\d[.,])" if parts[0].isdigit() else ""
    after = r"(?![.,]?\d)" if parts[-1].isdigit() else ""
    return re.search(before + pattern + after, _folded(reply)) is not None


def relaxed(reply: str, answer: str) -> bool:
    given, wanted = as_number(reply), as_number(answer)
    if given is None or wanted is None:
        return _bare(reply) == _bare(answer)
    return abs(given - wanted) <= TOLERANCE * abs(wanted) * (1 + 1e-9)


def same_reply(one: str, other: str) -> bool:
    """Whether two replies say the same: the same number, or else the same letters and digits."""
    if as_number(one) is not None and as_number(other) is not None:
        return as_number(one) == as_number(other)
    return re.findall(r"[^\W_]+", _folded(one)) == re.findall(r"[^\W_]+", _folded(other))


class Metric(NamedTuple):
    prompt: str
    is_right: Callable[[str, str], bool]  # of a reply and one accepted answer
    agree: Callable[[str, str], bool] = same_reply


METRICS: Mapping[str, Metric] = MappingProxyType(
    {
        "yesno": Metric(
            "{question} Answer yes or no.",
            same_yes_or_no,
            lambda one, other: same_yes_or_no(one, other) or same_reply(one, other),
        ),
        "contains": Metric(SHORT_ANSWER, contains),
        "relaxed": Metric(SHORT_ANSWER, relaxed),
    }
)
