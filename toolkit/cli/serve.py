"""`leanvlm serve`."""

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from ipaddress import ip_address
from traceback import format_exception

from leanvlm.utils.checks import InputError

from ..serving.settings import ServerSettings
from ..serving.sockets import bound_socket, listen
from .loading_flags import advise_on, chosen_engine
from .serve_flags import KEY_VARIABLE
from .terminal import say

PACKAGES = ("fastapi", "httpx", "prometheus-client", "pydantic", "uvicorn")  # the extra [serve]
LOGGERS = ("leanvlm.serving", "uvicorn")


def run(arguments: Namespace) -> None:
    if not all(find_spec(name.replace("-", "_")) for name in PACKAGES):
        raise InputError(f"The server needs the extra [serve]. Run: pip install {' '.join(PACKAGES)}")
    from ..serving.app import open_server

    settings = _chosen_settings(arguments)
    with bound_socket(arguments.host, arguments.port) as listener:
        settings = replace(settings, is_loopback=ip_address(listener.getsockname()[0]).is_loopback)
        if settings.api_key is None and not settings.is_loopback:
            say(f"warning: Anyone who reaches {arguments.host} can use the model. Set {KEY_VARIABLE} or --api-key.")
        engine = chosen_engine(arguments)
        engine.feature_cache.max_bytes = arguments.cache_bytes
        # Once the requests have finished, uvicorn raises the signal again. That is how a server ends, not a failure.
        with _logging_as_text(), open_server(engine, settings) as server, suppress(KeyboardInterrupt):
            say(f"Serving {settings.model_name} at {listen(listener)}/v1")
            advise_on(engine)
            server.run([listener])


def _chosen_settings(arguments: Namespace) -> ServerSettings:
    return ServerSettings(
        model_name=arguments.served_model_name or arguments.model,
        api_key=os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key,
        allow_urls=arguments.allow_urls,
        batch_size=arguments.batch_size,
        max_queue=arguments.max_queue,
        max_body_bytes=arguments.max_body_bytes,
    )


class TextHandler(logging.Handler):
    """A record may quote a caller. So controls are escaped, and only a record's first line starts at the margin."""

    def emit(self, record: logging.LogRecord) -> None:
        trace = "".join(format_exception(*record.exc_info)) if record.exc_info else ""
        with suppress(OSError):  # a full disk or a closed pipe is no reason to stop answering
            say(record.getMessage(), *(f"  {line}" for line in trace.splitlines()))


@contextmanager
def _logging_as_text() -> Iterator[None]:
    handler, loggers = TextHandler(), [logging.getLogger(name) for name in LOGGERS]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
