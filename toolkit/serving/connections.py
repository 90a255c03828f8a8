"""What is asked of a caller: its key, a body within the limits, and that it stays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256
from hmac import compare_digest

from fastapi import Request
from starlette.requests import ClientDisconnect

from .errors import ApiError

UPLOAD_SECONDS = 60  # a stalled upload holds a place in the queue


def require_key(request: Request, api_key: str | None) -> None:
    """Digests are compared, so that the time tells nothing about the key, not even its length."""
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = compare_digest(sha256(given.strip().encode()).digest(), sha256(api_key.encode()).digest())
    if scheme.lower() != "bearer" or not matches:
        message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
        raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def check_headers(request: Request, max_bytes: int) -> None:
    """A web page can post any other content type to a server on the visitor's machine, without asking it first."""
    _require_small(int(request.headers.get("content-length", 0)), max_bytes)
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Send the header 'Content-Type: application/json'.")


async def read_body(request: Request, max_bytes: int) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                _require_small(len(body) + len(chunk), max_bytes)
                body += chunk
    except TimeoutError:
        message = f"The body took over {UPLOAD_SECONDS} seconds to arrive. Send it again, or a smaller one."
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    return body


def _require_small(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"The body has over {max_bytes} bytes. Send smaller files, or raise the limit with --max-body-bytes."
        raise ApiError(413, message, "request_too_large")


@asynccontextmanager
async def until_disconnect(request: Request) -> AsyncIterator[None]:
    """Interrupt the block with `ClientDisconnect` if the caller hangs up. The body must have been read."""

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None
