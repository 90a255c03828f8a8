"""`POST /v1/chat/completions`, from the first byte to the last."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from time import perf_counter

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..storage.files import Json
from .checking import Checker
from .connections import Uploads, check_headers, require_key, until_disconnect
from .downloads import Downloader
from .errors import api_error
from .jobs import Job
from .media import attachments_of
from .responses import DONE, STREAM_HEADERS, chunk_bodies, completion_body, error_response, event, json_response
from .worker import Worker

OK, HUNG_UP = 200, 499  # the latter as nginx logs it


class ChatEndpoint:
    """An ASGI application, since a request holds its place and its job until its stream has ended.

    Args:
        checking: The one thread that parses and checks requests, so that the event loop does not.
    """

    def __init__(self, worker: Worker, checking: Executor) -> None:
        self.worker, self.settings, self.metrics = worker, worker.settings, worker.metrics
        self.checker, self.checking = Checker(worker.engine, self.settings.model_name), checking
        self.downloader = Downloader(self.settings.allow_urls, self.settings.max_body_bytes)
        self.uploads = Uploads(self.settings.max_body_bytes, self.settings.max_queue)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            require_key(request, self.settings.api_key)
            check_headers(request, self.settings.max_body_bytes)
            self.worker.require_room()
            arrival, body = perf_counter(), await self.uploads.read(request)
            with self.worker.place():
                status = await self._answer(request, body, arrival, send)
        except ClientDisconnect:
            status = HUNG_UP
        except Exception as error:
            response = error_response(api_error(error))
            status, error.__traceback__ = response.status_code, None  # its frames and the request hold each other
            await response(scope, receive, send)
        self.metrics.requests.labels(status).inc()

    async def _answer(self, request: Request, body: bytearray, arrival: float, send: Send) -> int:
        """Nothing is sent before the first token, so every refusal has its own status, even of a stream."""
        name, run = self.settings.model_name, asyncio.get_running_loop().run_in_executor
        async with until_disconnect(request):
            chat = await run(self.checking, self.checker.request, body)
            body.clear()
            contents = await self.downloader.contents(attachments_of(chat.dialogue))
            dialogue = await run(self.checking, self.checker.dialogue_of, chat, contents)
            job = Job(chat.options, chat.stream)
            with self.worker.submitted(dialogue, job):
                piece, status = await job.next_piece(), OK
                if chat.stream:
                    status = await _stream(chunk_bodies(job, piece, name, chat.include_usage), send)
                else:
                    await json_response(await completion_body(job, name))(request.scope, request.receive, send)
        if status == OK:
            self._record(job, arrival)
        return status

    def _record(self, job: Job, arrival: float) -> None:
        now = perf_counter()
        self.metrics.duration.observe(now - arrival)
        self.metrics.first_token.observe((job.first_token_time or now) - arrival)
        self.metrics.prompt_tokens.inc(job.prompt_tokens)
        self.metrics.completion_tokens.inc(sum(len(one.token_ids) for one in job.choices))


async def _stream(chunks: AsyncIterator[Json], send: Send) -> int:
    """A later failure is the last event, in place of `[DONE]`. Returns the status that the request counts as."""
    await send({"type": "http.response.start", "status": OK, "headers": STREAM_HEADERS})
    status, last = OK, DONE
    try:
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": event(chunk), "more_body": True})
    except Exception as error:
        failure = api_error(error)
        status, last = failure.status, event(failure.body)
    await send({"type": "http.response.body", "body": last})
    return status
