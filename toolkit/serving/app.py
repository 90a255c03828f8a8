"""The routes, and the server that runs them."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from time import time

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..engine.engine import Engine
from .chat_endpoint import ChatEndpoint
from .chat_request import require_model
from .connections import require_key, require_local_host
from .errors import ApiError, api_error, worker_stopped
from .metrics import Metrics
from .protocol import TimedProtocol
from .responses import error_response, json_response
from .settings import ServerSettings
from .worker import Worker

ROUTES = "POST /v1/chat/completions, GET /v1/models, GET /health and GET /metrics"
KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that they close it first


@contextmanager
def open_server(engine: Engine, settings: ServerSettings) -> Iterator[uvicorn.Server]:
    """A server to `run` on a socket. Within the block, the engine is its alone."""
    worker = Worker(engine, settings, Metrics())
    with ThreadPoolExecutor(1, "leanvlm-checker") as checking, worker.working():
        app = create_app(worker, checking)
        guarded = _for_local_hosts(app) if settings.is_loopback and settings.api_key is None else app
        yield uvicorn.Server(
            uvicorn.Config(
                guarded,
                http=TimedProtocol,
                log_config=None,
                lifespan="off",
                ws="none",
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )


def _for_local_hosts(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            require_local_host(Request(scope))
        except ApiError as error:
            return await error_response(error)(scope, receive, send)
        return await app(scope, receive, send)

    return guarded


def create_app(worker: Worker, checking: Executor) -> FastAPI:
    settings = worker.settings
    model = {"id": settings.model_name, "object": "model", "created": int(time()), "owned_by": "leanvlm"}
    chat = Route("/v1/chat/completions", ChatEndpoint(worker, checking), methods=["POST"])
    app = FastAPI(routes=[chat], openapi_url=None, redirect_slashes=False)
    for kind in (HTTPException, ApiError, Exception):
        app.add_exception_handler(kind, _report)

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        require_key(request, settings.api_key)
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> Response:
        require_key(request, settings.api_key)
        require_model(name, settings.model_name)
        return json_response(model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"}) if worker.is_alive else error_response(worker_stopped())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}. The routes are {ROUTES}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return error_response(api_error(error))
