"""Reading text as editors save it, and writing a file whole or not at all."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


def read_text(path: Path) -> str:
    """UTF-8 with or without its byte-order mark, or UTF-16 with one. Every kind of line end becomes a newline."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_writable(path: Path) -> None:
    """Fail before long work, not after it."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`, with its suffix. That file takes its place only if the block succeeds."""
    partial = _beside(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid4().hex[:8]}.partial{path.suffix}")
