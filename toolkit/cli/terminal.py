"""Printing. Answers, names and errors may hold anything, so what a terminal would obey is shown as an escape."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from tqdm import tqdm

# C0 but tab and newline; DEL and C1; line separators; bidirectional embeddings, overrides and isolates; surrogates
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
RAW_BYTES = range(0xDC80, 0xDD00)  # how Python holds the bytes of a name that is not UTF-8


def visible(text: str) -> str:
    """Lines and tabs stay."""
    return CONTROLS.sub(_escape, text)


def one_line(text: object) -> str:
    """For a name or a message."""
    return visible(str(text)).replace("\n", "\\n").replace("\t", "\\t")


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code & 0xFF:02x}" if code in RAW_BYTES else match[0].encode("unicode_escape").decode()


def emit(text: object, end: str = "\n") -> None:
    """A result. JSON passes unchanged, as it has escapes of its own."""
    encoding = sys.stdout and sys.stdout.encoding
    shown = visible(str(text))
    print(shown.encode(encoding, "backslashreplace").decode(encoding) if encoding else shown, end=end, flush=True)


def say(*lines: str) -> None:
    """A message, above any progress bar."""
    tqdm.write("\n".join(map(one_line, lines)), sys.stderr)


def progress_bar(title: str, unit: str, **options: Any) -> tqdm:
    """Into a log file, it writes seldom."""
    return tqdm(desc=title, unit=unit, miniters=0, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


def drop_unwritable_output() -> None:
    """Or Python would try it again as it exits, and complain."""
    streams: list[TextIO] = [*filter(None, (sys.stdout, sys.stderr))]
    for stream in streams:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def markdown_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    rows = [[one_line(cell).replace("|", "\\|") for cell in row] for row in (header, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def share_cell(share: dict[str, float] | None) -> str:
    return "-" if share is None else f"{share['value']:.1%} ({100 * share['low']:.0f}-{100 * share['high']:.0f})"


def speedup_cell(speedup: dict[str, float] | None) -> str:
    return "-" if speedup is None else "{value:.2f}x ({min:.1f}-{max:.1f})".format(**speedup)
