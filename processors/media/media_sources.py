"""Opening whatever holds an encoded file: a path, bytes, a file object, base64 or, on request, a URL."""

import os
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from io import BytesIO, TextIOBase
from pathlib import Path
from time import monotonic
from typing import BinaryIO, TypeGuard
from urllib.parse import unquote_to_bytes
from urllib.request import urlopen

from ...utils.checks import InputError
from .input_limits import Limits, how_to_raise

URL = re.compile(r"https?://", re.IGNORECASE)
DATA_URI = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
BARE_BASE64 = re.compile(r"iVBORw0KGg|[/_]9j[/_]|R0lGOD|UklGR")  # PNG, JPEG, GIF or RIFF
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
DOWNLOAD_BYTES, DOWNLOAD_SECONDS = 256 * 2**20, 60

FileSource = str | os.PathLike[str] | bytes | BinaryIO


class Unreadable(Exception):
    """Its message completes "The audio clip ..." or "The video ..."."""


def require_short(seconds: float, limits: Limits, limit: str = "audio_seconds") -> None:
    if seconds > (most := getattr(limits, limit)):
        raise Unreadable(f"is longer than {most:g} seconds. Cut it, or {how_to_raise(limit)}")


def source_name(source: object) -> str:
    """For messages. It completes "The image ..." and "The file ..."."""
    if isinstance(source, str) and is_base64(source):
        return "given as base64"
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return f"given as {len(source)} bytes"
    return name if isinstance(name := getattr(source, "name", None), str) else "given as a file object"


def is_read_once(source: object) -> bool:
    """Whether reading its header would consume it, as with a pipe, or cost a download."""
    if isinstance(source, str) and URL.match(source):
        return True
    if isinstance(source, str | os.PathLike):
        return os.path.exists(source) and not os.path.isfile(source)  # noqa: PTH110, PTH113 - Path raises on long text
    return _is_file(source) and not getattr(source, "seekable", bool)()


@contextmanager
def open_source(source: object, kind: str, allow_urls: bool) -> Iterator[BinaryIO]:
    """A seekable file. One that the caller gave is read from its start, and left open and where it was."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield BytesIO(source)
    elif isinstance(source, str) and URL.match(source):
        yield _download(source, allow_urls)
    elif isinstance(source, str) and is_base64(source):
        try:
            content = inline_content(source)
        except ValueError as error:
            raise InputError(f"The {kind} given as base64 is damaged ({error}). Encode it again.") from error
        yield BytesIO(content)
    elif isinstance(source, str | os.PathLike):
        with _open_path(Path(source), kind) as file:
            yield file if file.seekable() else BytesIO(file.read())
    elif not _is_file(source):
        raise InputError(f"Cannot read the {kind} from a {type(source).__name__}. Give a path, bytes or an array.")
    elif isinstance(source, TextIOBase) or getattr(source, "closed", False):
        raise InputError(f"The file {source_name(source)} is closed or open for text. Open it with mode 'rb'.")
    elif not getattr(source, "seekable", bool)():
        yield BytesIO(source.read())
    else:
        position = source.tell()
        try:
            source.seek(0)
            yield source
        finally:
            source.seek(position)


def _is_file(source: object) -> TypeGuard[BinaryIO]:
    return hasattr(source, "read")


def _open_path(path: Path, kind: str) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"There is no {kind} file {path!s:.300}. Check the path.") from error
    except (OSError, ValueError) as error:  # the latter for a character that no name can hold
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot open the {kind} {path!s:.300}: {cause}. Give a readable file.") from error


def is_base64(text: str) -> bool:
    """Whether it is a `data:` URI, or starts as a known format does in base64, and names no file."""
    return bool(DATA_URI.match(text) or BARE_BASE64.match(text)) and not os.path.exists(text)  # noqa: PTH110 - Path raises


def inline_content(text: str) -> bytes:
    """Of a `data:` URI or bare base64, in either alphabet, with or without line breaks and padding."""
    uri = DATA_URI.match(text)
    content = unquote_to_bytes(text[uri.end() :]) if uri else text.encode()
    if uri and not uri[1].strip().lower().endswith("base64"):
        return content
    letters = content.translate(FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    return b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def _download(url: str, allowed: bool) -> BytesIO:
    if not allowed:
        raise InputError(
            f"{url} is a URL, and URLs are not fetched unless you ask. Download it first, or pass allow_urls=True "
            "(for ask and show, --allow-urls)."
        )
    file, deadline = BytesIO(), monotonic() + DOWNLOAD_SECONDS
    try:
        with urlopen(url, timeout=DOWNLOAD_SECONDS) as response:
            while chunk := response.read1(2**20):
                file.write(chunk)
                if file.tell() > DOWNLOAD_BYTES or monotonic() > deadline:
                    raise OSError(f"it takes over {DOWNLOAD_BYTES} bytes or {DOWNLOAD_SECONDS} seconds")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"Cannot fetch {url}: {error}. Check the address, or download it first.") from error
    file.seek(0)
    return file
