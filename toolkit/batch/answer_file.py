"""The answers to a file of requests, one JSON object per line. The file is its own journal.

Lines are appended as they are finished, and put in order at the end. Each says what it was made from, so that a later
run can tell which request it answers. A kill or a full disk can only tear the last line, which is then made again.
Answers whose requests are gone wait in a second file, in case those come back.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import FORMATS, require_readable, upgraded_answers

from ..defaults import NEW_TOKENS
from ..storage.files import Json, filled_lines, only_writer, read_text, require_writable
from ..storage.staging import needing_space, write_text
from .request import Request

Record = dict[str, object]  # a line of the answers


class Stored(NamedTuple):
    """An answer. `digest` is `Request.digest`, which one in format 1 may lack."""

    record: Record
    digest: str | None
    digest_with_id: str


def matched(requests: Sequence[Request], stored: Sequence[Stored]) -> tuple[dict[int, Stored], list[Stored]]:
    """The answer for each request's number, and those that no request has. Equal requests may share one."""
    valid = [request for request in requests if not request.error]
    own, equal = {one.digest_with_id: one for one in stored}, {one.digest: one for one in stored}
    found = {
        request.number: answer
        for request in valid
        if (answer := own.get(request.digest_with_id) or equal.get(request.digest))
    }
    in_use = {(one.digest, one.record["answer"]) for one in found.values()}
    return found, [one for one in stored if (one.digest, one.record["answer"]) not in in_use]


LINE_STARTS = tuple(f'{{"format": {version}, "number": ' for version in range(1, FORMATS["answers"] + 1))
OTHER_OUT = "give another --out"
OWN_FIELDS = ("format", "number", "id", "made_from")


class AnswerFile:
    """Opening it keeps the answers that hold, and drops the errors, so that those requests are tried again.

    Args:
        setup: All that the answers depend on beside their requests.
        remedy: What to do if the file is that of another run.
    """

    def __init__(self, path: Path, requests: Sequence[Request], setup: Json, remedy: str = OTHER_OUT) -> None:
        self.path, self.requests, self.setup, self.remedy = path, requests, setup, remedy
        self.unused_path = path.with_name(f"{path.name}.unused")
        self.answered, self.set_aside = self._resume()

    def append(self, outcomes: Mapping[int, Mapping[str, object]]) -> None:
        """For each request's number, the fields of its reply, or an `error`."""
        text = _lines(self._record(number, outcome) for number, outcome in outcomes.items())
        with needing_space(self.path), self.path.open("ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        records = {record["number"]: record for _, record in _read(self.path)}
        _write(self.path, (records[number] for number in sorted(records)))

    def outcomes(self) -> dict[int, Mapping[str, object]]:
        """As they were appended."""
        return {record["number"]: _outcome(record) for _, record in _read(self.path)}

    def _record(self, number: int, outcome: Mapping[str, object]) -> dict[str, object]:
        request = self.requests[number - 1]
        digests = {"request": request.digest_with_id, "content": request.digest}
        named = {"format": FORMATS["answers"], "number": number, "id": request.id}
        setup = {name: value for name, value in self.setup.items() if value is not None}
        return {**named, **_outcome(outcome), "made_from": {**digests, **setup}}

    def _resume(self) -> tuple[set[int], int]:
        """The numbers that have an answer, and how many answers left the file. Each is in a file at every moment."""
        current, waiting = self._current_answers(), [record for _, record in self._upgraded(self.unused_path)]
        usable = [record for record in waiting if "answer" in record and not self._other_settings(record)]
        found, unused = matched(self.requests, [*map(_stored, [*usable, *current])])
        if current and not found:
            raise InputError(
                f"{self.path} answers none of these requests: their texts, options or media are others. "
                f"Check those, or {self.remedy}."
            )
        limit = 0 if self.setup.get("max_new_tokens") else NEW_TOKENS
        limits = {one.number: one.options.max_new_tokens or limit for one in self.requests}
        found = {number: one for number, one in found.items() if not _can_go_on(one.record, limits[number])}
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

    def _upgraded(self, path: Path) -> list[tuple[int, Json]]:
        lines, contents = dict(_read(path)), [one.contents for one in self.requests if not one.error]
        return [*zip(lines, upgraded_answers([*lines.values()], self.setup["settings"], contents), strict=True)]

    def _current_answers(self) -> list[Json]:
        answers = [(line, record) for line, record in self._upgraded(self.path) if "answer" in record]
        for line, record in answers:
            if changed := self._other_settings(record):
                raise InputError(
                    f"{self.path}, line {line}: this was answered with other settings: {', '.join(changed)}. "
                    f"Keep to those, or {self.remedy}."
                )
        return [record for _, record in answers]

    def _other_settings(self, record: Json) -> list[str]:
        """An answer that began in format 1 may lack `weights`."""
        made_from = {"weights": self.setup.get("weights")} | record["made_from"]
        changed = [name for name in self.setup if made_from.get(name) != self.setup[name]]
        return [name.replace("settings", "pruning") for name in changed if name != "weights" or "model" not in changed]


def _can_go_on(answer: Record, limit: int) -> bool:
    """Whether it was cut at a lower limit than its request has now. A page's digest leaves out the limit for this."""
    length, is_cut = answer.get("new_tokens"), answer.get("finish_reason") == "length" and "stop_reason" not in answer
    return is_cut and isinstance(length, int) and length < limit


def _outcome(record: Mapping[str, object]) -> Record:
    return {name: value for name, value in record.items() if name not in OWN_FIELDS}


def _stored(record: Json) -> Stored:
    return Stored(record, record["made_from"].get("content"), record["made_from"]["request"])


def _lines(records: Iterable[Mapping[str, object]]) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in records)


def _write(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    write_text(path, _lines(records))


def _read(path: Path) -> Iterator[tuple[int, Json]]:
    lines = filled_lines(read_text(path)) if path.exists() else []
    for place, line in lines:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            if place == lines[-1][0] and any(one.startswith(line.rstrip("\0")[: len(one)]) for one in LINE_STARTS):
                return
            record = None
        if isinstance(record, dict) and isinstance(record.get("format"), int):
            require_readable("answers", record["format"], f"{path}, line {place}: this")
        if not _is_record(record):
            raise InputError(f"{path}, line {place}: this is not an answer that leanvlm wrote. Give another --out.")
        yield place, record


def _is_record(record: object) -> bool:
    kinds = {"format": int, "number": int, "made_from": dict}
    if not isinstance(record, dict) or not all(isinstance(record.get(name), kind) for name, kind in kinds.items()):
        return False
    texts = record.get("answer", ""), record["made_from"].get("request"), record["made_from"].get("content", "")
    return all(isinstance(text, str) for text in texts)


def stored_setup(path: Path, asked: Json) -> Json:
    """What the file's first answer was made from. It is empty if there is none, or `AnswerFile` will refuse it.

    `asked` are the run's settings.
    """
    with suppress(OSError, InputError):
        if holds_answers(path) and (first := next((one for _, one in _read(path) if "answer" in one), None)):
            return upgraded_answers([first], asked, [])[0]["made_from"]
    return {}


def holds_answers(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.readline(100).startswith(tuple(map(str.encode, LINE_STARTS)))
    return False


@contextmanager
def opened_answers(
    path: Path, requests: Sequence[Request], setup: Json, remedy: str = OTHER_OUT
) -> Iterator[AnswerFile]:
    require_writable(path)
    target = path.resolve() if path.is_symlink() else path
    require_writable(target)
    with only_writer(target.with_name(f".{target.name}.lock"), str(path)):
        yield AnswerFile(target, requests, setup, remedy)
