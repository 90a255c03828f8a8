"""Answers as the rows of a table: JSON objects, or CSV that a spreadsheet opens safely."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from io import StringIO
from typing import NamedTuple

from ..storage.files import Json
from .request import Request

Outcomes = dict[int, Mapping[str, object]]  # for a request's number, the fields of its reply, or an `error`

TOKEN_COUNTS = ("prompt_tokens", "new_tokens")
LAST_COLUMNS = ("finish_reason", "stop_reason", *TOKEN_COUNTS, "error")
ASIDES = ("reasoning", "tool_calls", "logprobs", "others")
PENDING = {"error": "Not answered yet. Run the same command again."}
FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]")  # also the full-width signs
NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)*")


class Aside(str):
    """The name of a column that tells of the answer, and stands after all others."""


class Row(NamedTuple):
    keys: Json  # its first cells, which name it
    requests: Sequence[Request]


class Table(NamedTuple):
    rows: Sequence[Row]
    questions: Sequence[str] = ()  # of every row. With several, they name the columns

    @property
    def requests(self) -> list[Request]:
        return [request for row in self.rows for request in row.requests]

    def record(self, row: Row, outcomes: Outcomes) -> Json:
        answers = [_answer(request, outcomes.get(request.number, PENDING)) for request in row.requests]
        if len(self.questions) < 2:
            return row.keys | answers[0]
        asked = [{"question": one.question} | own for one, own in zip(row.requests, answers, strict=True)]
        errors = {"error": error} if (error := _errors(answers)) else {}
        return row.keys | {"answers": [] if row.requests[0].error else asked} | errors

    def json_lines(self, outcomes: Outcomes) -> bytes:
        return "".join(f"{json.dumps(self.record(row, outcomes))}\n" for row in self.rows).encode()

    def csv(self, outcomes: Outcomes, delimiter: str) -> bytes:
        """Excel needs the byte-order mark to read UTF-8. Quotes keep a cell whole where several delimiters count."""
        rows = [self._cells(row, outcomes) for row in self.rows]
        last = [name for name in LAST_COLUMNS if name != "stop_reason" or any(name in row for row in rows)]
        names = [*dict.fromkeys(name for row in rows for name in row if name not in LAST_COLUMNS)]
        header = [
            *(one for one in names if not isinstance(one, Aside)),
            *last,
            *(one for one in names if isinstance(one, Aside)),
        ]
        text = StringIO()
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(as_cell, header))
        writer.writerows([as_cell(row.get(name)) for name in header] for row in rows)
        return text.getvalue().encode("utf-8-sig", "backslashreplace")

    def _cells(self, row: Row, outcomes: Outcomes) -> Json:
        answers = [_answer(request, outcomes.get(request.number, PENDING)) for request in row.requests]
        cells, asides = dict(row.keys), dict[str, object]()
        for request, answer in zip(row.requests, answers, strict=True):
            for name, value in () if request.error else _values(request, answer).items():
                labels = [request.question] * (len(self.questions) > 1) + [name] * (name is not None)
                column = " ".join(map(str, labels)) or "answer"
                while column in cells or column in LAST_COLUMNS:
                    column = f"answer.{column}"
                cells[column] = value
                if name in answer.get("confidence", ()):
                    asides[f"{column} confidence"] = answer["confidence"][name]
            prefix = f"{request.question} " * (len(self.questions) > 1)
            asides |= {prefix + name: answer[name] for name in ASIDES if name in answer}
        for column, value in asides.items():
            while column in cells:
                column = f"{column}."
            cells[Aside(column)] = value
        if reasons := {answer["finish_reason"] for answer in answers if "finish_reason" in answer}:
            cells["finish_reason"] = "length" if "length" in reasons else "stop"
            cells |= {name: sum(answer.get(name, 0) for answer in answers) for name in TOKEN_COUNTS}
        if causes := dict.fromkeys(answer["stop_reason"] for answer in answers if "stop_reason" in answer):
            cells["stop_reason"] = " ".join(causes)
        return cells | {"error": _errors(answers)}


def _answer(request: Request, outcome: Mapping[str, object]) -> Json:
    """With a schema, it also has the `parsed` value, or else an `error`."""
    if request.options.schema is None or "answer" not in outcome or outcome.get("stop_reason") == "blank":
        return dict(outcome)
    try:
        return {**outcome, "parsed": json.loads(str(outcome["answer"]))}
    except (ValueError, RecursionError):
        remedy = "Raise --max-new-tokens" if outcome["finish_reason"] == "length" else "Leave out the stop strings"
        remedy = "Bound its strings and lists" if "stop_reason" in outcome else remedy
        return {**outcome, "error": f"{request.place}: the JSON is unfinished. {remedy}. It is: {outcome['answer']}"}


def _values(request: Request, answer: Json) -> dict[str | None, object]:
    """By property, for an object; else the answer, under None."""
    properties = dict.fromkeys((request.options.schema or {}).get("properties", ()))
    if "parsed" not in answer:
        return properties or {None: None if "error" in answer else answer["answer"]}
    parsed, spelled = answer["parsed"], json.loads(answer["answer"], parse_float=str)  # so that 30.90 keeps its zero
    if not isinstance(parsed, dict):
        return {None: spelled if isinstance(parsed, float) else parsed}
    return properties | {name: spelled[name] if isinstance(one, float) else one for name, one in parsed.items()}


def _errors(answers: Sequence[Json]) -> str:
    return " ".join(dict.fromkeys(answer["error"] for answer in answers if "error" in answer))


def as_cell(value: object) -> str:
    """What a spreadsheet would take for a formula gets an apostrophe before it, as OWASP advises."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if FORMULA.match(text) and not NEGATIVE_NUMBER.fullmatch(text) else text
