"""The answers to a file of requests, one JSON object per line. The file is its own journal.

Lines are appended as they are finished, and put in order at the end. Each says what it was made from, so that a later
run can tell which request it answers. A kill or a full disk can only tear the last line, which is then made again.
Answers whose requests are gone wait in a second file, in case those come back.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..conversions.disk_space import needing_space
from ..files import only_writer, require_writable, write_durably
from ..json_lines import numbered_lines
from .answer_matching import Stored, matched
from .request_file import Request

FORMAT_VERSION = 1
LINE_START = f'{{"format": {FORMAT_VERSION}, "number": '
OWN_FIELDS = ("format", "number", "id", "made_from")


class AnswerFile:
    """Opening it keeps the answers that hold, and drops the errors, so that those requests are tried again.

    Args:
        setup: All that the answers depend on beside their requests.
    """

    def __init__(self, path: Path, requests: Sequence[Request], setup: Mapping[str, Any]) -> None:
        self.path, self.requests, self.setup = path, requests, setup
        self.unused_path = path.with_name(f"{path.name}.unused")
        self.answered, self.set_aside = self._resume()

    def append(self, outcomes: Mapping[int, Mapping[str, Any]]) -> None:
        """For each request's number, the fields of its reply, or an `error`."""
        text = _lines(self._record(number, outcome) for number, outcome in outcomes.items())
        with needing_space(self.path), self.path.open("ab") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        records = {record["number"]: record for _, record in _read(self.path)}
        _write(self.path, (records[number] for number in sorted(records)))

    def _record(self, number: int, outcome: Mapping[str, object]) -> dict[str, object]:
        request = self.requests[number - 1]
        digests = {"request": request.digest_with(json.dumps(request.id, sort_keys=True)), "content": request.digest}
        fields = {name: value for name, value in outcome.items() if name not in OWN_FIELDS}
        named = {"format": FORMAT_VERSION, "number": number, "id": request.id}
        return {**named, **fields, "made_from": {**digests, **self.setup}}

    def _resume(self) -> tuple[set[int], int]:
        """The numbers that have an answer, and how many answers left the file. Each is in a file at every moment."""
        current, waiting = self._current_answers(), [record for _, record in _read(self.unused_path)]
        usable = [record for record in waiting if "answer" in record and not self._other_settings(record)]
        found, unused = matched(self.requests, [*map(_stored, [*usable, *current])])
        if current and not found:
            raise ValueError(
                f"{self.path} answers none of these requests: they, or the files that they name, are others. "
                "Check --batch, or give another --out."
            )
        idle = {id(one.record) for one in unused}
        aside, taken = [record for record in current if id(record) in idle], {*map(id, usable)} - idle
        if aside:
            _write(self.unused_path, [*waiting, *aside])
        _write(self.path, (self._record(number, one.record) for number, one in found.items()))
        if taken and (rest := [record for record in (*waiting, *aside) if id(record) not in taken]):
            _write(self.unused_path, rest)
        elif taken:
            self.unused_path.unlink()
        return set(found), len(aside)

    def _current_answers(self) -> list[dict[str, Any]]:
        answers = [(line, record) for line, record in _read(self.path) if "answer" in record]
        for line, record in answers:
            if changed := self._other_settings(record):
                raise ValueError(
                    f"{self.path}, line {line}: this was answered with other settings: {', '.join(changed)}. "
                    "Keep to those, or give another --out."
                )
        return [record for _, record in answers]

    def _other_settings(self, record: dict[str, Any]) -> list[str]:
        return [name for name, value in self.setup.items() if record["made_from"].get(name) != value]


def _stored(record: dict[str, Any]) -> Stored:
    return Stored(record, record["made_from"].get("content"), record["made_from"]["request"])


def _lines(records: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def _write(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    write_durably(path, lambda partial: partial.write_bytes(_lines(records)))


def _read(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = numbered_lines(path) if path.exists() else []
    for place, line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if place == lines[-1][0] and LINE_START.startswith(line.rstrip("\0")[: len(LINE_START)]):
                return
            record = None
        if fault := _fault(record):
            raise ValueError(f"{path}, line {place}: {fault}")
        yield place, record


def _fault(record: object) -> str | None:
    fields = record if isinstance(record, dict) else {}
    if isinstance(fields.get("format"), int) and fields["format"] > FORMAT_VERSION:
        return f"this is format {fields['format']}, and this code reads {FORMAT_VERSION}. Upgrade leanvlm."
    kinds = {"format": int, "number": int, "made_from": dict}
    if all(isinstance(fields.get(name), kind) for name, kind in kinds.items()):
        made_from = fields["made_from"]
        texts = fields.get("answer", ""), made_from.get("request"), made_from.get("content", "")
        if all(isinstance(text, str) for text in texts):
            return None
    return "this is not an answer that leanvlm wrote. Give another --out."


@contextmanager
def opened_answers(path: Path, requests: Sequence[Request], setup: Mapping[str, Any]) -> Iterator[AnswerFile]:
    require_writable(path)
    target = path.resolve() if path.is_symlink() else path
    require_writable(target)
    with only_writer(target.with_name(f".{target.name}.lock"), str(path)):
        yield AnswerFile(target, requests, setup)
