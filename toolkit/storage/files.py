"""Reading text and JSON Lines as editors save them, and checking where output goes."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from hashlib import file_digest
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import text_digest

from .staging import DiskFull, needing_space, partial_path

PICTURE_FORMATS = (".png", ".jpg", ".jpeg", ".webp")
LINE_END = re.compile(r"(\r\n?|\n)\ufeff?")  # files that were joined have a byte-order mark within
Json = dict[str, Any]  # an object, as it is stored or printed


def read_text(path: Path) -> str:
    """In the Unicode encoding that the file's start shows. Every kind of line end becomes a newline."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: this is not UTF-8. Save the file as UTF-8, or "CSV UTF-8".') from error
    return LINE_END.sub("\n", text)


def short_digest(value: object) -> str:
    return text_digest(json.dumps(value, sort_keys=True))


def digest_of(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file, or is a broken link.")
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from error


def require_writable(path: Path) -> None:
    """Fail before long work, not after it."""
    try:
        with needing_space(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is {'a folder, ' * path.is_dir()}not a plain file. Give the name of a file.")
            probe = partial_path(path)
            probe.touch()
            probe.unlink()
    except DiskFull:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def require_apart(output: Path, flag: str, inputs: Iterable[str | Path], kind: str = "input") -> None:
    """Refuse an output that is one of `inputs`, by whatever path or link."""
    if (written := _file_id(os.path.realpath(output))) is not None:
        for file in inputs:
            if _file_id(file) == written:
                raise InputError(f"Writing {output} would replace the {kind} {file}. Give another {flag}.")


def _file_id(path: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@contextmanager
def only_writer(lock: Path, what: str) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    try:
        with needing_space(what):
            held = FileLock(lock, blocking=False).acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing {what}. Wait for it to end.") from error
    with held:
        yield


def filled_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_object(line: str, **options: Any) -> Json:
    try:
        fields = json.loads(line, **options)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "nested too deep"
        raise InputError(f"not valid JSON ({cause}). Each line must hold one whole object.") from error
    if not isinstance(fields, dict):
        raise InputError('not an object. Write {"image": "a.png", "question": "..."}.')
    return fields


def read_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error


def refuse_slips(fields: Json, known: Collection[str]) -> None:
    """Other fields are the user's own, but a mistyped name must not lose its value."""
    for name in (name for name in fields if name not in known):
        if meant := get_close_matches(name.lower(), [field for field in known if field not in fields], 1, 0.85):
            raise InputError(f"unknown field {name!r}. Did you mean {meant[0]!r}?")


def file_named(name: str, listed_in: Path, folder: Path | None = None) -> Path:
    """In `folder`, or beside the list, which may have been written on Windows."""
    file = (folder or listed_in.parent) / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111 - Path may raise
    if os.path.exists(file) and not file.is_file() and not file.is_dir():  # noqa: PTH110 - Path raises on long text
        raise InputError(f"{file} is a pipe or a device, which cannot be read twice. Save it as a file.")
    return file
