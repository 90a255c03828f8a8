"""Reading the body of a request for a chat completion. What we would not honour is refused."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from leanvlm.processors.chat_message import Dialogue
from leanvlm.utils.checks import InputError, require_known

from ..engine.messages import LONGEST_NAME, parse_message
from ..engine.options import OPTION_FIELDS, UNSUPPORTED, RequestOptions
from .errors import ApiError
from .media import attachments_of, decoded, with_contents

MOST_VALUES, MOST_PARTS, LONGEST_FIELD = 250_000, 2048, 200_000
EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'

Name = Annotated[str, Field(max_length=LONGEST_FIELD)]

OF_REPLIES = ("annotations", "parsed", "reasoning", "reasoning_content")  # clients send a reply back whole


class Fields(BaseModel):
    """Null counts as absent. An unknown name is refused, unless it is among those that are `passed` on or over."""

    model_config = ConfigDict(strict=True, extra="allow")
    kind: ClassVar[str]
    passed: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in given:
            require_known(name[:LONGEST_NAME], (*cls.model_fields, *cls.passed), cls.kind)
        return given


class ChatMessage(Fields):
    kind = "field of a message"
    passed = ("name", "tool_calls", "tool_call_id", "function_call", *OF_REPLIES)
    role: str
    content: Any = None  # `parse_message` checks it, as it does for all other callers


class StreamOptions(Fields):
    kind = "stream option"
    include_usage: bool = False
    include_obfuscation: bool = False


class ChatBody(Fields):
    """The options stay extra fields, for `RequestOptions`. The others that are passed change no answer."""

    kind = "field"
    passed = (*OPTION_FIELDS, *UNSUPPORTED, "safety_identifier", "metadata", "service_tier")
    passed += ("prompt_cache_retention", "prompt_cache_options")
    model: Name | None = None
    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_PARTS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: bool = False
    cache_salt: Name | None = None
    prompt_cache_key: Name | None = None
    user: Name | None = None


class ChatRequest(NamedTuple):
    dialogue: Dialogue  # each medium's source is its content, or a URL that is still to be fetched
    options: RequestOptions
    stream: bool
    include_usage: bool


def read_request(content: bytes | bytearray, model_name: str) -> ChatRequest:
    body = _validated(content)
    require_model(model_name if body.model is None else body.model, model_name)
    if body.store:
        raise InputError("This server stores no answers. Leave out 'store'.")
    if body.stream_options.include_obfuscation:
        raise InputError("This server does not pad its chunks. Leave out 'include_obfuscation'.")
    fields = body.model_extra or {}
    for name in fields.keys() - {"draft", "prediction"}:
        if len(json.dumps(fields[name], ensure_ascii=False)) > LONGEST_FIELD:
            raise InputError(f"The field {name!r} has over {LONGEST_FIELD:,} characters. Shorten it.")
    caller = json.dumps([body.cache_salt, body.prompt_cache_key, body.user])  # only equal ones share the caches
    options = RequestOptions.read(fields | {"cache_salt": caller})
    return ChatRequest(_dialogue(body.messages), options, body.stream, body.stream_options.include_usage)


def require_model(asked: str, model_name: str) -> None:
    if asked != model_name:
        message = f"This server has the model {model_name!r}, not {asked!r:.200}. Give that name, or none."
        raise ApiError(404, message, "model_not_found", "model")


def _validated(content: bytes | bytearray) -> ChatBody:
    """No other thread runs while it is parsed, so its values are counted first."""
    if sum(map(content.count, b",[{")) > MOST_VALUES:
        raise InputError(f"The body has over {MOST_VALUES:,} commas and opening brackets. Send a smaller one.")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON ({error}). Send an object, such as {EXAMPLE}.") from error
    if not isinstance(fields, dict):
        raise InputError(f"The body is not a JSON object. Send one, such as {EXAMPLE}.")
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param, own = ".".join(map(str, first["loc"])), first.get("ctx", {}).get("error")
        raise ApiError(
            400, str(own or f"{param}: {first['msg']}. A request is like {EXAMPLE}."), param=param or None
        ) from error


def _dialogue(messages: list[ChatMessage]) -> Dialogue:
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    if (count := len(messages) + len(parts)) > MOST_PARTS:
        raise InputError(f"The request has {count} messages and parts, and the limit is {MOST_PARTS}. Give fewer.")
    if any(isinstance(part, Mapping) and part.get("path") is not None for part in parts):
        raise InputError("The server reads no local files. Send the file's content as a data: URI, in place of 'path'.")
    dialogue = [parse_message(dict(message)) for message in messages]
    return with_contents(dialogue, (decoded(source, name) for name, source in attachments_of(dialogue)))
