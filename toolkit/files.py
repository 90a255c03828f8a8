"""Reading text as editors save it, and writing a file whole or not at all."""

import codecs
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from .conversions.disk_space import DiskFull, needing_space


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8 with or without its byte-order mark, or UTF-16 with one. Every kind of line end becomes a newline."""
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig", errors)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def digest_of(path: Path) -> str:
    try:
        if not path.is_file():
            raise ValueError(f"{path} is not a file, or is a broken link.")
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give a readable file.") from error


def require_writable(path: Path) -> None:
    """Fail before long work, not after it."""
    try:
        with needing_space(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise ValueError(f"{path} is {'a folder, ' * path.is_dir()}not a plain file. Give the name of a file.")
            probe = _beside(path)
            probe.touch()
            probe.unlink()
    except DiskFull:
        raise
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def require_apart(output: Path, flag: str, inputs: Iterable[str | Path], kind: str = "input") -> None:
    """Refuse an output that is one of `inputs`, by whatever path or link."""
    if (written := _file_id(os.path.realpath(output))) is not None:
        for file in inputs:
            if _file_id(file) == written:
                raise ValueError(f"Writing {output} would replace the {kind} {file}. Give another {flag}.")


def _file_id(path: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`, with its suffix. That file takes its place only if the block succeeds."""
    partial = _beside(path)
    try:
        with needing_space(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_durably(path: Path, write: Callable[[Path], Any]) -> None:
    """Whole or not at all, also if the power fails. A file that is replaced keeps its permissions."""
    with staged_file(path) as partial:
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)


@contextmanager
def only_writer(lock: Path, what: str) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    try:
        with needing_space(what):
            held = FileLock(lock, blocking=False).acquire()
    except Timeout as error:
        raise ValueError(f"Another process is writing {what}. Wait for it to end.") from error
    with held:
        yield


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid4().hex[:8]}.partial{path.suffix}")
