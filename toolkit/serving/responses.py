"""An answer in OpenAI's shapes: whole, or as server-sent events."""

import json
from collections.abc import AsyncIterator, Mapping
from time import time
from uuid import uuid4

from fastapi import Response

from ..storage.files import Json
from .errors import ApiError
from .jobs import Job

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
DONE = b"data: [DONE]\n\n"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote text that UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


def event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


def completion_body(job: Job, model_name: str) -> Json:
    message = {"role": "assistant", "content": job.text, "refusal": None}
    choices = _choices(job.finish_reason, message=message, **_stop_reason(job))
    return _heading("chat.completion", model_name) | {"choices": choices, "usage": _usage(job)}


async def chunk_bodies(job: Job, piece: str | None, model_name: str, include_usage: bool) -> AsyncIterator[Json]:
    """`piece` is the job's first."""
    heading = _heading("chat.completion.chunk", model_name) | ({"usage": None} if include_usage else {})
    yield heading | {"choices": _choices(None, delta={"role": "assistant", "content": ""})}
    while piece is not None:
        yield heading | {"choices": _choices(None, delta={"content": piece})}
        piece = await job.next_piece()
    yield heading | {"choices": _choices(job.finish_reason, delta={}, **_stop_reason(job))}
    if include_usage:
        yield heading | {"choices": [], "usage": _usage(job)}


def _heading(kind: str, model_name: str) -> Json:
    return {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": int(time()), "model": model_name}


def _choices(finish_reason: str | None, **content: object) -> list[Json]:
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]


def _stop_reason(job: Job) -> Json:
    return {"stop_reason": job.stop_reason} if job.stop_reason else {}


def _usage(job: Job) -> dict[str, int]:
    prompt, new = job.prompt_tokens, len(job.token_ids)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
