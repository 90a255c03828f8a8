"""Files of requests: one JSON object per line. A faulty line becomes a request with an error, and stops nothing."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from leanvlm.conversions.staging import NOT_UTF8
from leanvlm.processors.media.media_sources import is_base64

from ..files import Json, digest_of, file_named, numbered_lines, parse_object, refuse_slips
from ..hardware import cause_of
from ..preprocessing import Sources

MEDIA_FIELDS = (("image", "images"), ("audio", "audios"), ("video", "videos"))  # in the order of `Sources`
FIELDS = ("id", "question", "prompt", *(name for names in MEDIA_FIELDS for name in names))
DEEPEST_ID = 100
EXAMPLE = '{"image": "a.png", "question": "..."}'


class Request(NamedTuple):
    number: int  # from 1. Blank lines do not count
    line: int
    id: object
    question: str = ""
    sources: Sources = Sources()
    contents: str = ""  # the question and the digests of the media, as JSON without its opening bracket
    error: str | None = None

    @property
    def files(self) -> list[Path]:
        return [source for own in self.sources for source in own if isinstance(source, Path)]

    @property
    def digest(self) -> str:
        """Of all that its answer depends on."""
        return _digest(f"[{self.contents}")

    def digest_with(self, id_as_json: str) -> str:
        """The digest of [id, question, media], had the request that id."""
        return _digest(f"[{id_as_json}, {self.contents}")


def read_requests(path: Path) -> list[Request]:
    digest = cache(_media_digest)
    lines = numbered_lines(path, errors="surrogateescape")
    requests = [_request(path, number, *line, digest) for number, line in enumerate(lines, 1)]
    if not requests:
        raise ValueError(f"{path} has no requests. Write one per line: {EXAMPLE}")
    if all(request.error for request in requests):
        raise ValueError(f"{path} has no valid request. Line {requests[0].line}: {requests[0].error}")
    return requests


def short_digest(value: object) -> str:
    return _digest(json.dumps(value, sort_keys=True))


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def _request(path: Path, number: int, line: int, text: str, digest: Callable[..., str]) -> Request:
    request = Request(number, line, number)
    try:
        if NOT_UTF8.search(text):
            raise ValueError("this is not UTF-8. Save the file as UTF-8.")
        fields = {name: value for name, value in parse_object(text).items() if value is not None}
        request = request._replace(id=_checked_id(fields.get("id", number)))
        refuse_slips(fields, FIELDS)
        request = request._replace(sources=_sources(fields, path))
        question = fields.get("prompt", fields.get("question", "" if request.sources.clips else None))
        if not isinstance(question, str):
            raise ValueError("'question' is missing or not text. Give it as text.")
    except Exception as error:
        return request._replace(error=cause_of(error))
    question = question if "prompt" in fields else question.strip()
    contents = json.dumps([question, [[*map(digest, own)] for own in request.sources]])
    return request._replace(question=question, contents=contents.removeprefix("["))


def _checked_id(value: object, depth: int = 0) -> object:
    """What JSON barely reads, it may fail to write."""
    if depth > DEEPEST_ID:
        raise ValueError("'id' is nested too deep. Give a text or a number.")
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _checked_id(part, depth + 1)
    return value


def _sources(fields: Json, path: Path) -> Sources:
    if not any(name in fields for names in MEDIA_FIELDS for name in names):
        raise ValueError(f"""it names no image, audio or video. Write {EXAMPLE}, or "images": [] for text alone.""")
    return Sources(*([source for name in names for source in _listed(fields, name, path)] for names in MEDIA_FIELDS))


def _listed(fields: Json, field: str, path: Path) -> list[str | Path]:
    given = fields.get(field, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{field!r} must be a file's name, or a list of them; got {json.dumps(given):.80}.")
    return [_source(name, path) for name in names]


def _source(name: str, path: Path) -> str | Path:
    if "://" in name or name.startswith("data:"):
        return name
    file = file_named(name, path)
    return name if is_base64(name) and not os.path.isfile(file) else file  # noqa: PTH113 - Path raises on long text


def _media_digest(source: str | Path) -> str:
    """An address stands for itself. A file that cannot be read is reported when its request's turn comes."""
    with suppress(ValueError):
        return digest_of(source) if isinstance(source, Path) else short_digest(source)
    return short_digest(str(source))
