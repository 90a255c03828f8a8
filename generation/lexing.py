"""Cutting a prompt into text, image placeholders, braces and operators, and escaping text so that it stays text."""

import re
from collections.abc import Collection, Iterator
from types import MappingProxyType
from typing import NamedTuple
from unicodedata import combining, east_asian_width

from ..utils.checks import InputError

REACH = 50  # characters shown on each side of the caret


class PromptError(InputError):
    """A mistake at `offset` in `prompt`. Its `line` and `column` count from 1."""

    def __init__(self, prompt: str, offset: int, cause: str, remedy: str) -> None:
        super().__init__(prompt, offset, cause, remedy)
        self.cause, self.remedy = cause, remedy
        self.line, self.column = prompt.count("\n", 0, offset) + 1, offset - prompt.rfind("\n", 0, offset)
        self._before, self._after = prompt[offset - self.column + 1 : offset], prompt[offset:].partition("\n")[0]

    def __str__(self) -> str:
        before = _printable("..." * (len(self._before) > REACH) + self._before[-REACH:])
        after = _printable(self._after[:REACH] + "..." * (len(self._after) > REACH))
        caret = " " * sum(map(_width, before)) + "^"
        return f"{self.cause} (line {self.line}, column {self.column}):\n  {before}{after}\n  {caret}\n{self.remedy}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _width(character: str) -> int:
    return 0 if combining(character) else 1 + (east_asian_width(character) in "WF")


LEVELS = MappingProxyType({"|": 1, "^": 1, "&": 2, "/": 2, "~": 3})  # higher binds tighter
MOST_WEIGHT = 1000
IMAGE_NAME = r"[\w.-]+"
SPECIAL = r"[|^&/~{}\\]|<(?=image:)"
TOKEN = re.compile(
    rf"""(?P<operator>[|^&/~])(?:\\\[(?P<weights>[^\]]*)\])?
    | (?P<brace>[{{}}])
    | \\(?P<escaped>{SPECIAL})
    | (?P<stray>\\)
    | (?P<image><image:(?:(?P<name>{IMAGE_NAME})>)?)
    | (?P<text>[^|^&/~{{}}\\<]+|<)""",
    re.VERBOSE,
)
NUMBER = re.compile(r" *(\d+(\.\d*)?|\.\d+) *")


class Placeholder(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f"<image:{self.name}>"


class Token(NamedTuple):
    symbol: str  # an operator or a brace; empty for content
    offset: int
    content: str | Placeholder = ""
    weights: tuple[float, ...] = ()


def escape(text: str) -> str:
    """The prompt that expands to `text` alone: nothing in it is an operator, a group or an image placeholder."""
    return re.sub(SPECIAL, r"\\\g<0>", text)


def tokens(prompt: str, images: Collection[str] | None) -> Iterator[Token]:
    """`images` are the bound names. With `None`, placeholders are text."""
    for found in TOKEN.finditer(prompt):
        if found["stray"]:
            raise _stray_backslash(prompt, found.start())
        if found["operator"] or found["brace"]:
            yield Token(found[0][0], found.start(), weights=_weights(found))
        elif found["image"] and images is not None:
            yield Token("", found.start(), _placeholder(found, images))
        else:
            yield Token("", found.start(), found["escaped"] or found[0])


def _stray_backslash(prompt: str, offset: int) -> PromptError:
    remedy = r"Write \\ for a backslash. It escapes only | ^ & / ~ { } \ and <image:."
    if prompt.startswith("[", offset + 1):
        remedy = r"Write \\ for a backslash. Weights go right after their operator, as in A~\[0.5]B."
    return PromptError(prompt, offset, "This backslash escapes nothing", remedy)


def _placeholder(found: re.Match[str], images: Collection[str]) -> Placeholder:
    if found["name"] is None:
        remedy = r"Write <image:NAME> whole, with letters, digits, _ . or - in the name. For text, write \<image:."
        raise PromptError(found.string, found.start(), "This image placeholder is incomplete", remedy)
    if found["name"] not in images:
        remedy = f"Bind it, or use a bound name: {', '.join(images) or 'there is none'}."
        raise PromptError(found.string, found.start(), f"No image is named {found['name']!r}", remedy)
    return Placeholder(found["name"])


def _weights(found: re.Match[str]) -> tuple[float, ...]:
    if found["weights"] is None:
        return ()
    symbol, parts, offset = found["operator"], found["weights"].split(","), found.start() + 1
    if symbol == "^":
        raise PromptError(found.string, offset, "^ takes no weights", "Leave them out, or use ~.")
    weights = tuple(float(part) for part in parts if NUMBER.fullmatch(part))
    if len(weights) != len(parts) or len(parts) > (1 if symbol == "~" else 2) or max(weights) > MOST_WEIGHT:
        form = r"one number, as in A~\[0.5]B" if symbol == "~" else rf"one or two numbers, as in A{symbol}\[2,0.5]B"
        raise PromptError(found.string, offset, "These weights are not valid", f"Give {form}, from 0 to {MOST_WEIGHT}.")
    if weights == (0, 0):
        raise PromptError(found.string, offset, "Both weights are 0", "Raise one of them.")
    return weights
