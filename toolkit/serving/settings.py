"""What the operator of a server chooses."""

from dataclasses import dataclass, field

from leanvlm.utils.checks import InputError

from ..defaults import BODY_BYTES, QUEUE_LENGTH, SERVER_BATCH_SIZE


@dataclass(frozen=True)
class ServerSettings:
    """docs/serving.md explains the flags of the same names.

    Args:
        model_name: What `/v1/models` lists, and a request's `model` must say.
        batch_size: The most requests that run together.
        max_queue: The most requests that are accepted and not yet answered.
        is_loopback: Whether it listens only to its own machine.
    """

    model_name: str
    api_key: str | None = field(default=None, repr=False)
    allow_urls: bool = False
    batch_size: int = SERVER_BATCH_SIZE
    max_queue: int = QUEUE_LENGTH
    max_body_bytes: int = BODY_BYTES
    is_loopback: bool = True

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key and all("!" <= one <= "~" for one in self.api_key)):
            raise InputError("The API key is empty, or has a space or a character that is not ASCII. Choose another.")
