"""Failures, as OpenAI's API reports them."""

import logging
from collections.abc import Mapping

from leanvlm.processors.media.input_limits import PromptTooLong
from leanvlm.utils.checks import InputError

from ..runtime.hardware import cause_of, is_out_of_memory
from ..storage.files import Json

LONGEST_MESSAGE = 2000  # a message may quote the request
RETRY_SECONDS = 1
TYPES = {401: "authentication_error", 429: "rate_limit_error"}
logger = logging.getLogger(__name__)


class ApiError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.status, self.code, self.param, self.headers = status, code, param, headers

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: Exception) -> ApiError:
    """What the caller is told. The server's own faults go to the log, since they may name its files."""
    if isinstance(error, ApiError):
        return error
    if is_out_of_memory(error):
        logger.warning("Memory ran out for a request alone.")
        message = "Memory ran out for this request alone. Give fewer or smaller images, or prune more."
        return ApiError(500, message, "out_of_memory", headers={"x-should-retry": "false"})
    if isinstance(error, InputError):
        return ApiError(400, cause_of(error), "context_length_exceeded" if isinstance(error, PromptTooLong) else None)
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.", "internal_error")


def queue_full(how: str) -> ApiError:
    message = f"The queue is full, {how}. Try again, or raise --max-queue."
    return ApiError(429, message, "queue_full", headers={"Retry-After": str(RETRY_SECONDS)})


def worker_stopped() -> ApiError:
    return ApiError(503, "The model's worker has stopped. See the server's log, and restart it.", "worker_stopped")
