"""Files of requests and of questions: JSON Lines, a JSON array, or a table. A faulty record spoils only itself."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from leanvlm.utils.checks import InputError

from .csv_files import table_rows
from .files import Json, filled_lines, parse_object, read_text

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
NumberParser = Callable[[str], object] | None


class Record(NamedTuple):
    number: int  # of its line or item
    place: str  # for messages, such as "line 3"
    fields: Json  # without those that are null or empty cells
    error: str | None = None


def read_records(
    path: Path, columns: Collection[str], json_columns: Collection[str] = (), parse_number: NumberParser = None
) -> list[Record]:
    """The name and the start of the file tell its format.

    Args:
        columns: The known fields, by which a table's header is found.
        json_columns: Those whose cells hold JSON values, not text.
    """
    if path.suffix.lower() in WORKBOOKS:
        raise InputError(f"{path} is not a text file. Save it as CSV UTF-8.")
    text = read_text(path)
    if _is_table(path, text):
        rows = table_rows(path, text, columns, json_columns)
        return [_record(line, f"line {line}", fields) for line, fields in rows]
    if (items := _items(path, text, parse_number)) is not None:
        return [_record(at, f"item {at}", item) for at, item in enumerate(items, 1)]
    return [*_json_lines(text, parse_number)]


def _is_table(path: Path, text: str) -> bool:
    if not text.strip() or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return False
    if path.suffix.lower() in (".csv", ".tsv"):
        return not re.match(r"[\s\[]*\{", text)
    return not re.search(r"^[ \t]*[\[{]", text, re.MULTILINE)


def _items(path: Path, text: str, parse_number: NumberParser) -> list[object] | None:
    """Those of a file that is one JSON value. None for JSON Lines."""
    first, _, rest = text.strip().partition("\n")
    if not (first.startswith("[") or (first.strip() == "{" and rest)):
        return None
    try:
        value = json.loads(text, parse_float=parse_number, parse_int=parse_number)
    except RecursionError as error:
        raise InputError(f"{path} is not valid JSON (nested too deep). Write an array of objects.") from error
    except json.JSONDecodeError as error:
        with suppress(InputError):  # only the first of its lines is faulty
            if first.strip() != "[" and parse_object(rest.strip().partition("\n")[0]):
                return None
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg} at column {error.colno}). "
            "Write one array of objects, or one whole object on each line."
        ) from error
    return value if isinstance(value, list) else [value]


def _json_lines(text: str, parse_number: NumberParser) -> Iterator[Record]:
    for line, content in filled_lines(text):
        fields: Json | InputError
        try:
            fields = parse_object(content, parse_float=parse_number, parse_int=parse_number)
        except InputError as error:
            fields = error
        yield _record(line, f"line {line}", fields)


def _record(number: int, place: str, fields: object) -> Record:
    """`fields` may be the error of reading them."""
    if isinstance(fields, InputError):
        return Record(number, place, {}, str(fields))
    if not isinstance(fields, dict):
        return Record(number, place, {}, 'not an object. Write {"image": "a.png", "question": "..."}.')
    return Record(number, place, {name: value for name, value in fields.items() if value is not None})
