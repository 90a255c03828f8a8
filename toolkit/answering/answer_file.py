"""The answers to a file of requests, one JSON object per line. The file is its own journal.

Lines are appended as they are finished, and put in order at the end. Each says what it was made from, so that a later
run can tell whether it still holds. A kill can only tear the last line, which is then made again.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..files import only_writer, require_writable, write_durably
from ..json_lines import numbered_lines
from .request_file import Request

FORMAT_VERSION = 1
LINE_START = f'{{"format": {FORMAT_VERSION}, "number": '
START_ANEW = "Give another --out, or delete the file to start anew."


class AnswerFile:
    """Opening it keeps the answers that hold, and drops the errors, so that those requests are tried again.

    Args:
        setup: All that the answers depend on beside their requests.
    """

    def __init__(self, path: Path, requests: Sequence[Request], setup: Mapping[str, Any]) -> None:
        self.path, self.requests, self.setup = path, requests, setup
        self.answered = self._tidy(keep_errors=False)

    def append(self, outcomes: Mapping[int, Mapping[str, Any]]) -> None:
        """For each request's number, the fields of its reply, or an `error`."""
        text = "".join(self._line(self.requests[number - 1], outcome) for number, outcome in outcomes.items())
        with self.path.open("ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        self._tidy(keep_errors=True)

    def _line(self, request: Request, outcome: Mapping[str, Any]) -> str:
        named = {"format": FORMAT_VERSION, "number": request.number, "id": request.id}
        return json.dumps({**named, **outcome, "made_from": self._made_from(request)}) + "\n"

    def _made_from(self, request: Request) -> dict[str, Any]:
        return {"request": request.digest, **self.setup}

    def _tidy(self, keep_errors: bool) -> set[int]:
        """Write the lines anew, in order, and give their numbers. Nothing is written unless all of them hold."""
        lines = {record["number"]: line for record, line in self._read() if keep_errors or "answer" in record}
        text = "".join(f"{lines[number]}\n" for number in sorted(lines))
        write_durably(self.path, lambda partial: partial.write_bytes(text.encode()))
        return set(lines)

    def _read(self) -> Iterator[tuple[dict[str, Any], str]]:
        lines = numbered_lines(self.path) if self.path.exists() else []
        for place, line in lines:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if place == lines[-1][0] and LINE_START.startswith(line.rstrip("\0")[: len(LINE_START)]):
                    return
                record = None
            if fault := self._fault(record):
                raise ValueError(f"{self.path}, line {place}: {fault}")
            yield record, line

    def _fault(self, record: Any) -> str | None:
        if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > FORMAT_VERSION:
            return f"this is format {record['format']}, and this code reads {FORMAT_VERSION}. Upgrade leanvlm."
        kinds = {"format": int, "number": int, "made_from": dict}
        if not isinstance(record, dict) or not all(isinstance(record.get(name), kind) for name, kind in kinds.items()):
            return f"this is not an answer that leanvlm wrote. {START_ANEW}"
        if "answer" not in record:
            return None
        if not 1 <= (number := record["number"]) <= len(self.requests):
            return f"this answers request {number}, and there are now {len(self.requests)} requests. {START_ANEW}"
        wanted, found = self._made_from(self.requests[number - 1]), record["made_from"]
        if changed := [name for name in self.setup if found.get(name) != wanted[name]]:
            return f"this was answered with other settings: {', '.join(changed)}. Keep to those, or give another --out."
        if found.get("request") != wanted["request"]:
            return (
                f"request {number}, or a file that it names, has changed or moved since it was answered. "
                "Delete this line to have it answered again, or give another --out."
            )
        return None


@contextmanager
def opened_answers(path: Path, requests: Sequence[Request], setup: Mapping[str, Any]) -> Iterator[AnswerFile]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file, so a batch could not resume from it. Give the name of a file.")
    target = path.resolve() if path.is_symlink() else path
    require_writable(target)
    with only_writer(target.with_name(f".{target.name}.lock"), str(path)):
        yield AnswerFile(target, requests, setup)
