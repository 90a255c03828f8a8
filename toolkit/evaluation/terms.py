"""Reading a text as words and numbers, each in one spelling, so that two texts can be compared."""

import unicodedata
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

SAME_MARKS = str.maketrans("\u2212\u2010\u2012\u2013\u2019\u02bc\u2044\u066b\u066c", "----''/.,")
# These scripts put no space after a word, or in Korean before its particle. Each character is taken for a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
LETTER = rf"[[\p{{L}}\p{{M}}]--{UNSPACED}]"
NUMERAL, YEAR = "[\u3007零一二三四五六七八九十百千万萬亿億]", r"(?<!\d)(?:19|20)\d\d(?!\d)"

WORD = rf"(?P<word>{LETTER}+(?:[+\#]++(?!\w))? | (?=\p{{L}})\X)"
SIGN = rf"(?: (?<!{LETTER}|[\d%)\-]) (?P<sign>-) (?:\p{{Sc}}\ ?)? )?"
GROUPED = r"""
    (?<!\d[.,]) (?:
          (?P<whole>[1-9]\d{0,2}(?:'\d{3})+) (?:[.,](?P<part>\d+))?
        | (?P<whole>[1-9]\d{0,2}(?:,\d{3})+ | [1-9]\d?(?:,\d\d)+,\d{3}) (?:\.(?P<part>\d+))?
        | (?P<whole>[1-9]\d{0,2}(?:\.\d{3})+) ,(?P<part>\d+)
        | (?P<whole>[1-9]\d{0,2}(?:\.\d{3}){2,})
    ) (?![.,]?\d)
"""
LOOSE = r"""
    (?<!\d[.,/:]) (?P<whole>[1-9]\d{0,2}(?:\ \d{3})+) (?:[.,](?P<part>\d+))? (?![.,]?\d)
    | (?<!\d[.,]) (?P<whole>\d+),(?P<part>\d+) (?![.,]?\d)
"""
PLAIN = rf"(?<!\d\.) (?P<whole>\d+|(?<!{LETTER}|[\d.)%]))\.(?P<part>\d+) (?!\.?\d) | (?P<whole>\d+)"
FLAGS = regex.VERBOSE | regex.VERSION1
NUMBER = rf"{SIGN}(?:{GROUPED}|{LOOSE}|{PLAIN})"
TERM = regex.compile(rf"{WORD}|{NUMBER}", FLAGS)
TERM_OF_LISTS = regex.compile(rf"{WORD}|{SIGN}(?:{GROUPED}|{PLAIN})", FLAGS)
QUANTITY = regex.compile(rf"\+?\p{{Sc}}?\s*{NUMBER}\s*[%\p{{Sc}}]?", FLAGS)

# What stands before or after a word or a number that is only a piece of a larger one.
GOES_BACK = regex.compile(
    rf"""
      (?<={LETTER}') (?:s|t|d|m|ll|re|ve) (?!{LETTER})  # I'd
    | (?<=(?<!{LETTER}){LETTER}\.|\d) {LETTER} (?!{LETTER})  # U.S.A, 3D
    | (?<=(?<!{LETTER}){LETTER}) \d++ (?![.,]\d)  # B12
    | (?<=\d[-/:.]) (?!{YEAR}) \d  # 1/2, 10:30, 18-11-18
    | (?<={NUMERAL}) {NUMERAL}
    """,
    FLAGS,
)
GOES_ON = regex.compile(
    rf"""
      (?<=n) 't (?!{LETTER})
    | (?<=(?<!{LETTER}){LETTER}) (?:\.{LETTER}(?!{LETTER}) | \d)
    | (?<=\d) (?<!{YEAR}) [-/:.]\d
    | (?<={NUMERAL}) {NUMERAL}
    """,
    FLAGS,
)


class Term(NamedTuple):
    text: str
    is_number: bool
    after_space: bool
    can_start: bool  # a phrase
    can_end: bool


def folded(text: str) -> str:
    """In NFKC, without case or invisible characters, and with ASCII's digits, minus and apostrophe."""
    text = regex.sub(r"(?<=[0-9])(?=[\p{No}\uff0c])", "\t", text)  # or NFKC would make 102 of 10², and 3,5 of a list
    text = unicodedata.normalize("NFKC", text).casefold().translate(SAME_MARKS)
    text = regex.sub(r"[\p{Cf}\p{Variation_Selector}]|(?<=i)\u0307", "", text)
    return regex.sub(r"\d", lambda digit: str(int(digit[0])), text)


def terms(text: str, *, lists: bool = False) -> list[Term]:
    """With `lists`, "6 536" and "1,2" are two numbers each."""
    text, found, end = folded(text), [], 0
    for term in (TERM_OF_LISTS if lists else TERM).finditer(text):
        after_space, end = any(map(str.isspace, text[end : term.start()])), term.end()
        edges = not GOES_BACK.match(text, term.start()), not GOES_ON.match(text, end)
        found.append(Term(term["word"] or _spelled(term), not term["word"], after_space, *edges))
    return found


def quantity(text: str) -> float | None:
    """The value, if the text is one number, perhaps with a currency's or the percent sign."""
    found = QUANTITY.fullmatch(folded(text))
    return float(_spelled(found)) if found else None


def is_unspaced(word: str) -> bool:
    return regex.match(UNSPACED, word) is not None


def _spelled(number: regex.Match) -> str:
    """A day's or an hour's leading zero goes, as do a fraction's last ones. Those of a code such as 0042 stay."""
    whole, part = regex.sub(r"\D|^0(?=\d$)", "", number["whole"]) or "0", (number["part"] or "").rstrip("0")
    digits = f"{whole}.{part}" if part else whole
    return f"-{digits}" if number["sign"] and digits != "0" else digits
