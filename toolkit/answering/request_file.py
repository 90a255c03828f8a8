"""Files of requests: one JSON object per line. A faulty line becomes a request with an error, and stops nothing."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from ..files import digest_of
from ..json_lines import file_named, numbered_lines, parse_object, refuse_slips
from .answerer import Sources

MEDIA_FIELDS = (("image", "images"), ("audio", "audios"), ("video", "videos"))  # in the order of `Sources`
FIELDS = ("id", "question", "prompt", *(name for names in MEDIA_FIELDS for name in names))
EXAMPLE = '{"image": "a.png", "question": "..."}'


class Request(NamedTuple):
    number: int  # from 1. Blank lines do not count
    line: int
    id: Any
    question: str = ""
    sources: Sources = Sources()
    digest: str = ""  # of the id, the question and the media's contents
    error: str | None = None


def read_requests(path: Path) -> list[Request]:
    digest = cache(_media_digest)
    requests = [_request(path, number, *line, digest) for number, line in enumerate(numbered_lines(path), 1)]
    if not requests:
        raise ValueError(f"{path} has no requests. Write one per line: {EXAMPLE}")
    if all(request.error for request in requests):
        raise ValueError(f"{path} has no valid request. Line {requests[0].line}: {requests[0].error}")
    return requests


def short_digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _request(path: Path, number: int, line: int, text: str, digest: Callable[[Any], str]) -> Request:
    request = Request(number, line, number)
    try:
        fields = {name: value for name, value in parse_object(text).items() if value is not None}
        request = request._replace(id=fields.get("id", number))
        refuse_slips(fields, FIELDS)
        sources = _sources(fields, path)
        question = fields.get("prompt", fields.get("question", "" if sources.clips else None))
        if not isinstance(question, str):
            raise ValueError("'question' is missing or not text. Give it as text.")
    except ValueError as error:
        return request._replace(error=str(error))
    question = question if "prompt" in fields else question.strip()
    contents = [request.id, question, [[*map(digest, own)] for own in sources]]
    return request._replace(question=question, sources=sources, digest=short_digest(contents))


def _sources(fields: dict[str, Any], path: Path) -> Sources:
    if not any(name in fields for names in MEDIA_FIELDS for name in names):
        raise ValueError(f"""it names no image, audio or video. Write {EXAMPLE}, or "images": [] for text alone.""")
    return Sources(*([source for name in names for source in _listed(fields, name, path)] for names in MEDIA_FIELDS))


def _listed(fields: dict[str, Any], field: str, path: Path) -> list[str | Path]:
    given = fields.get(field, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{field!r} must be a file's name, or a list of them; got {json.dumps(given):.80}.")
    return [name if "://" in name or name.startswith("data:") else file_named(name, path) for name in names]


def _media_digest(source: str | Path) -> str:
    """An address stands for itself. A file that cannot be read is reported when its request's turn comes."""
    with suppress(OSError, ValueError):
        return digest_of(source) if isinstance(source, Path) else short_digest(source)
    return ""
