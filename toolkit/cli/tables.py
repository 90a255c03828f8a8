"""Markdown tables that also read well in a terminal."""

from collections.abc import Sequence

from .terminal import one_line


def markdown_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    rows = [[one_line(cell).replace("|", "\\|") for cell in row] for row in (header, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def share_cell(share: dict[str, float] | None) -> str:
    return "-" if share is None else f"{share['value']:.1%} ({100 * share['low']:.0f}-{100 * share['high']:.0f})"


def speedup_cell(speedup: dict[str, float] | None) -> str:
    return "-" if speedup is None else "{value:.2f}x ({min:.1f}-{max:.1f})".format(**speedup)
