"""A conversation once it is parsed. Every request is one, whoever sent it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]
Kind = Literal["image", "audio", "video"]
KINDS: tuple[Kind, ...] = ("image", "audio", "video")


class Medium(NamedTuple):
    kind: Kind
    source: Any  # as its reader takes it; once it `is_read`, a PIL image or a `Video`. The processor reads a clip
    is_read: bool = False
    is_detailed: bool = False  # whether it asks for full resolution
    max_pixels: int | None = None  # to which an image is scaled down when it is read


class Message(NamedTuple):
    role: Role
    parts: Sequence[str | Medium]
    tool_calls: Sequence[Mapping[str, Any]] = ()  # an assistant's, as chat templates take them
    tool_call_id: str | None = None  # of the call that a tool's message answers

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]


Dialogue = Sequence[Message]


def texts_in(dialogue: Dialogue) -> list[str]:
    return [text for message in dialogue for text in message.texts]


def media_in(dialogue: Dialogue) -> list[Medium]:
    return [part for message in dialogue for part in message.parts if isinstance(part, Medium)]


def sources_in(dialogue: Dialogue, kind: Kind) -> list[Any]:
    return [medium.source for medium in media_in(dialogue) if medium.kind == kind]


def map_media(dialogue: Dialogue, change: Callable[[Medium], Medium | None]) -> list[Message]:
    """Each medium in its order is replaced by what `change` gives, or left out if that is None."""
    changed = ([part if isinstance(part, str) else change(part) for part in message.parts] for message in dialogue)
    return [
        message._replace(parts=[part for part in parts if part is not None])
        for message, parts in zip(dialogue, changed, strict=True)
    ]
