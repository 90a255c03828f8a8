"""An answer in OpenAI's shapes: whole, or as server-sent events."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from time import time
from uuid import uuid4

from fastapi import Response

from ..engine.completions import Completion
from ..engine.logprobs import TokenLogprob
from ..storage.files import Json
from .errors import ApiError
from .jobs import Job, Piece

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


async def completion_body(job: Job, model_name: str) -> Json:
    while await job.next_piece():
        pass
    choices = []
    for index, one in enumerate(job.choices):
        message = {"role": "assistant", "content": one.text or (None if one.tool_calls else ""), "refusal": None}
        message |= _delta("reasoning", one.reasoning) if one.reasoning else {}
        choices.append(_choice(index, one, one.logprobs, message=message | _tool_calls(one), **_end(one)))
    return _heading("chat.completion", model_name) | {"choices": choices, "usage": _usage(job)}


async def chunk_bodies(job: Job, piece: Piece | None, model_name: str, include_usage: bool) -> AsyncIterator[Json]:
    """`piece` is the job's first. A chunk has the log-probabilities of the tokens that have come since the last."""
    heading = _heading("chat.completion.chunk", model_name) | ({"usage": None} if include_usage else {})
    choices, told = job.choices, [0] * job.options.n
    for index, one in enumerate(choices):
        yield heading | {"choices": [_choice(index, one, [], delta={"role": "assistant", "content": ""})]}
    while piece is not None:
        index, one = piece.choice, choices[piece.choice]
        new = one.logprobs[told[index] :]
        told[index] += len(new)
        if piece.field:
            yield heading | {"choices": [_choice(index, one, new, delta=_delta(piece.field, piece.text))]}
        else:
            yield heading | {"choices": [_choice(index, one, new, delta=_tool_calls(one, is_chunk=True), **_end(one))]}
        piece = await job.next_piece()
    if include_usage:
        yield heading | {"choices": [], "usage": _usage(job)}


def _delta(field: str, text: str) -> Json:
    """Clients read a thought under one of two names."""
    return {"content": text} if field == "content" else {"reasoning": text, "reasoning_content": text}


def _tool_calls(completion: Completion, is_chunk: bool = False) -> Json:
    calls = []
    for index, (name, arguments) in enumerate(completion.tool_calls):
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        call: Json = {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}
        calls.append(call | ({"index": index} if is_chunk else {}))
    return {"tool_calls": calls} if calls else {}


def _heading(kind: str, model_name: str) -> Json:
    return {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": int(time()), "model": model_name}


def _choice(index: int, completion: Completion, logprobs: Sequence[TokenLogprob], **content: object) -> Json:
    listed = {"content": [one.to_dict() for one in logprobs], "refusal": None} if completion.options.logprobs else None
    return {"index": index, "logprobs": listed, "finish_reason": None, **content}


def _end(completion: Completion) -> Json:
    extras = {"stop_reason": completion.stop_reason, "confidence": completion.confidence}
    return {"finish_reason": completion.finish_reason} | {name: value for name, value in extras.items() if value}


def _usage(job: Job) -> dict[str, int]:
    prompt, new = job.prompt_tokens, sum(len(one.token_ids) for one in job.choices)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
