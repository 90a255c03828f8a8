"""Reading CSV and TSV as spreadsheets save them."""

import csv
import json
import re
from ast import literal_eval
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import islice, zip_longest
from pathlib import Path

from leanvlm.utils.checks import InputError

from .files import Json

DELIMITERS = ",;\t|"
TITLE_ROWS = 20  # the most that may stand above the header
LABEL_COLUMNS = ("answer", "ground_truth", "gt", "expected", "reference", "target", "label")  # beside `answers`
LIST_COLUMNS = ("images", "audios", "videos", "answers", *LABEL_COLUMNS, "stop", "stop_strings")
DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|-?0,\d+")  # but not 1,000
ONE_OR_THOUSAND = re.compile(r"[1-9]\d{0,2}\.000")


def table_rows(
    path: Path, text: str, columns: Collection[str], json_columns: Collection[str]
) -> list[tuple[int, Json | InputError]]:
    """Each row's first line, and its filled cells by their columns, or else its fault. Empty rows are left out."""
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))  # a cell may hold an image as base64
    try:
        delimiter, above, header = _header(path, text, columns)
        rows = [*islice(_rows(path, text, delimiter, strict=True), above + 1, None)]
    finally:
        csv.field_size_limit(limit)
    if twice := [name for name in columns if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    filled = ((line, cells) for line, cells in rows if "".join(cells).strip() and _names(cells) != header)
    return [(line, _fields(header, cells, delimiter, json_columns)) for line, cells in filled]


def _header(path: Path, text: str, columns: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows above, and the names. It is the first row with the most known names."""
    candidates = [
        (delimiter, above, _names(cells))
        for delimiter in DELIMITERS
        for above, (_, cells) in enumerate(islice(_rows(path, text, delimiter, strict=False), TITLE_ROWS + 1))
    ]
    best = max(candidates, key=lambda one: (len({*one[2]} & {*columns}), -one[1]))
    if len({*best[2]} & {*columns}) < 2 and not {"messages", "conversations", "audio"} & {*best[2]}:
        raise InputError(
            f"{path} is not JSON, and has no header row that names the columns image and question. Its first line is "
            f"{text.lstrip().partition(chr(10))[0]!r:.80}. Add that row, or write one JSON object on each line."
        )
    return best


def _names(cells: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
    return names[: max((place for place, name in enumerate(names, 1) if name), default=0)]


def _rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell that starts with a quotation mark does not end with one ({error}). "
            "Put the whole cell in quotation marks, and double those within it."
        ) from error


def _fields(
    header: Sequence[str], cells: Sequence[str], delimiter: str, json_columns: Collection[str]
) -> Json | InputError:
    if "".join(cells[len(header) :]).strip():
        return InputError(
            f"this row has {len(cells)} cells, and the header has {len(header)}. "
            f"Put a cell that contains {delimiter!r} in quotation marks."
        )
    filled = {name: cell.strip() for name, cell in zip_longest(header, cells, fillvalue="") if name and cell.strip()}
    return {
        name: _as_list(cell) if name in LIST_COLUMNS else _as_value(cell) if name in json_columns else cell
        for name, cell in filled.items()
    }


def _as_list(cell: str) -> object:
    """A list is spelled as in JSON, or as pandas writes Python's. Any other cell is one entry."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=str, parse_int=str)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(entries := literal_eval(cell), list):
                return [*map(str, entries)]
    return cell


def _as_value(cell: str) -> object:
    """What is not JSON, or is ambiguous, stays text, for the field's own check to refuse."""
    spelled = cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell) else cell
    with suppress(ValueError, RecursionError):
        return cell if ONE_OR_THOUSAND.fullmatch(cell) else json.loads(spelled.lower() if cell.isalpha() else spelled)
    return cell
