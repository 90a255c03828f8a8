"""Refusing a bad request before it waits for the model."""

from collections.abc import Sequence
from copy import deepcopy

from leanvlm.processors.chat_message import Dialogue, media_in
from leanvlm.utils.checks import InputError

from ..engine.engine import Engine
from ..engine.preprocessing import Preprocessor
from .chat_request import ChatRequest, read_request
from .errors import ApiError
from .media import attachments_of, check_image, with_contents


class Checker(Preprocessor):
    """For one thread. It has a processor of its own, since a tokenizer changes its padding on each call.

    No pixels are decoded here, so a waiting request holds no more memory than its files.
    """

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.config, self.limits, self.processor = engine.config, engine.limits, deepcopy(engine.processor)
        self.settings_of, self.model_name, self.max_pixels = engine.settings_of, model_name, engine.max_pixels

    def request(self, body: bytes | bytearray) -> ChatRequest:
        """All that can be told before its URLs are fetched."""
        try:
            request = read_request(body, self.model_name)
            self.settings_of(request.options)
        except (TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"A field has a value of the wrong type or size ({error}). Correct it.") from error
        self.limits.check_count(len(media_in(request.dialogue)))
        if (limit := request.options.max_new_tokens or 0) > self.positions:
            message = f"max_tokens is {limit}, and the model reads {self.positions} tokens in all. Ask for fewer."
            raise ApiError(400, message, param="max_tokens")
        return request

    @property
    def positions(self) -> int:
        """For a prompt and its answer. The operator may allow prompts beyond the context."""
        return max(self.context, self.limits.most_tokens(self.context) + 1)

    def dialogue_of(self, request: ChatRequest, contents: Sequence[bytes]) -> Dialogue:
        """Checked, and with the content of each medium in its place."""
        dialogue = with_contents(request.dialogue, contents)
        for medium, (name, _) in zip(media_in(dialogue), attachments_of(dialogue), strict=True):
            if medium.kind == "image":
                check_image(medium.source, name)
        return self.checked(dialogue, request.options)
