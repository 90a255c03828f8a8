"""Parsing chat messages, and putting conversations together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from leanvlm.processors.chat_message import KINDS, Dialogue, Kind, Medium, Message, Role, sources_in
from leanvlm.processors.conversations import MessageDict, as_batch
from leanvlm.processors.media.audio_reading import AudioSource
from leanvlm.processors.media.image_reading import ImageSource
from leanvlm.processors.media.media_sources import FileSource
from leanvlm.utils.checks import InputError, require_known

from .tools import read_tool_calls

ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {"developer": "system"}
MEDIA_TYPES: dict[str, Kind] = {name.format(kind): kind for kind in KINDS for name in ("{}", "{}_url", "input_{}")}
TYPES = (*MEDIA_TYPES, "text", "input_text", "output_text")
PART_FIELDS = ("type", *TYPES, "url", "base64", "path", "detail")
SOURCE_FIELDS = ("url", "data", "format", "detail")
HARMLESS = ("index", "annotations", "cache_control")  # data sets and clients add them, and they ask for nothing
LONGEST_NAME = 80
LOW_DETAIL_PIXELS = 512 * 512  # as in OpenAI's API


class Sources(NamedTuple):
    """The media that go before a question, by their kind."""

    images: Sequence[ImageSource] = ()
    clips: Sequence[AudioSource] = ()
    videos: Sequence[FileSource] = ()

    def as_parts(self) -> list[Medium]:
        by_kind: dict[Kind, Sequence[object]] = {"image": self.images, "video": self.videos, "audio": self.clips}
        return [Medium(kind, source) for kind, sources in by_kind.items() for source in sources]


def parse_messages(messages: Sequence[MessageDict]) -> list[Message]:
    """As transformers' chat templates or OpenAI's API spell them."""
    if isinstance(messages, list | tuple):  # a message that calls tools needs no content
        messages = [
            {"content": None, **one} if isinstance(one, Mapping) and "tool_calls" in one else one for one in messages
        ]
    (messages, *_), is_batch = as_batch(messages)
    if is_batch:
        raise InputError("Give one conversation, a list of messages. For several, use answer_batch.")
    return [*map(parse_message, messages)]


def parse_message(message: MessageDict) -> Message:
    role, content, call_id = str(message["role"]), message["content"], message.get("tool_call_id")
    if role == "function" or message.get("function_call"):
        raise InputError("function_call and the role 'function' are not supported. Use tool_calls and the role 'tool'.")
    require_known(role[:LONGEST_NAME], ROLES, "role")
    calls = read_tool_calls(message.get("tool_calls") or [])
    if (calls and role != "assistant") or (call_id and role != "tool"):
        raise InputError("tool_calls belong to an assistant's message, and tool_call_id to a tool's. Check the role.")
    content = [] if content is None and calls else content
    parts = [*map(_part, content)] if isinstance(content, list | tuple) else [_text(content)]
    return Message(ROLES[role], parts, calls, None if call_id is None else str(call_id))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"A message's content is a string, or a list of typed parts; got {value!r:.80}.")
    return value


def _part(part: object) -> str | Medium:
    if not isinstance(part, Mapping):
        raise InputError(f'A part of a message is a dict, such as {{"type": "text", "text": "..."}}; got {part!r:.80}.')
    require_known(name := str(part.get("type"))[:LONGEST_NAME], TYPES, "type of content")
    kind, details = MEDIA_TYPES.get(name), [part.get("detail")]
    keys = name, kind or "text", f"{kind}_url", "url", "path", "base64"
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, Mapping) and "array" not in value:
        _require_honoured(value, SOURCE_FIELDS, f"field of {name}")
        details.append(value.get("detail"))  # OpenAI's chat API has it here, and its Responses API beside the source
        value = value.get("url", value.get("data"))
    if value is None:
        raise InputError(f"A part of type {name!r} has no content. Give it under the key {name!r}.")
    _require_honoured(part, PART_FIELDS, "field of a part")
    if kind is None:
        return _text(value)
    return Medium(
        kind, value, is_detailed="high" in details, max_pixels=LOW_DETAIL_PIXELS if "low" in details else None
    )


def _require_honoured(fields: Mapping[str, object], known: Sequence[str], kind: str) -> None:
    for name, value in fields.items():
        if value is not None and name not in HARMLESS:
            require_known(str(name)[:LONGEST_NAME], known, kind)
    if fields.get("detail") not in (None, "auto", "high", "low"):
        raise InputError(f"The detail {fields['detail']!r:.80} is not known. Give auto, low or high.")


def has_system(dialogue: Dialogue) -> bool:
    return any(message.role == "system" for message in dialogue)


def with_system(dialogue: Dialogue, system: str | None) -> Dialogue:
    """A system message of its own goes before this default."""
    return [Message("system", [system]), *dialogue] if system and not has_system(dialogue) else dialogue


def with_question(dialogue: Dialogue, media: Sequence[str | Medium], question: str) -> Dialogue:
    return [*dialogue, Message("user", [*media, question])]


def require_words(dialogue: Dialogue) -> None:
    """Refuse an empty question, unless a clip may be the question. A message of media alone is not one."""
    texts = dialogue[-1].texts
    if texts and not "".join(texts).strip() and not sources_in(dialogue[-1:], "audio"):
        raise InputError("The question is empty. Say what you want to know.")
