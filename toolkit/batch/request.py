"""One request among many, and the digests by which its stored answer is found again."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from leanvlm.processors.chat_message import KINDS, Dialogue, Medium, Message, media_in, sources_in
from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import text_digest

from ..engine.messages import Sources, with_question, with_system
from ..engine.options import PLAIN, RequestOptions
from ..storage.files import Json, digest_of, short_digest

NO_EFFECT = ("draft", "cache_salt")  # on an answer


class Defaults(NamedTuple):
    """What holds for the requests that have none of their own."""

    system: str | None = None
    history: Dialogue = ()  # the messages before the question
    options: RequestOptions = PLAIN

    @property
    def opening(self) -> Dialogue:
        return with_system(self.history, self.system)


NO_DEFAULTS = Defaults()


class Request(NamedTuple):
    number: int  # from 1. Blank lines do not count
    place: str  # for messages, such as "line 3"
    id: object
    dialogue: Dialogue = ()  # its media are not read yet
    contents: str = ""  # all that its answer depends on, as a JSON list
    error: str | None = None
    options: RequestOptions = PLAIN
    media: tuple[str, ...] = ()  # their digests, in the dialogue's order
    pages: Sequence[int] = ()  # if its last image is a document, those that stand in its place
    is_page: bool = False  # whether a job on documents made it

    @property
    def question(self) -> str:
        return "".join(self.dialogue[-1].texts) if self.dialogue else ""

    @property
    def digest(self) -> str:
        return text_digest(self.contents)

    @property
    def digest_with_id(self) -> str:
        return text_digest(f"[{json.dumps(self.id, sort_keys=True)}, {self.contents.removeprefix('[')}")

    def require_unchanged(self) -> None:
        """Its answer is stored under the digests that its files had when the run began."""
        for medium, digest in zip(media_in(self.dialogue), self.media, strict=bool(self.contents)):
            if isinstance(medium.source, Path) and _media_digest(medium.source) != digest:
                raise InputError(f"{medium.source} has changed since this run began. Run the command again.")


def files_in(dialogue: Dialogue) -> list[Path]:
    return [medium.source for medium in media_in(dialogue) if isinstance(medium.source, Path)]


class RequestMaker:
    """Completes the requests of one run. It reads each file once."""

    def __init__(self) -> None:
        self._of: Callable[[Any], str] = cache(_media_digest)
        self.samples = Counter[str]()

    def make(self, request: Request, dialogue: Dialogue, options: RequestOptions) -> Request:
        """A plain request's contents are [question, media]. Stored answers depend on that, so all else comes third."""
        request = request._replace(dialogue=dialogue, options=(options := options.for_dialogue(dialogue)))
        by_kind = [sources_in(dialogue, kind) for kind in KINDS]
        layout = [*map(_layout, dialogue)]
        is_plain = layout == [*map(_layout, with_question((), Sources(*by_kind).as_parts(), request.question))]
        more: Json = {name: value for name, value in vars(options).items() if value != getattr(PLAIN, name)}
        more = {name: value for name, value in more.items() if name not in NO_EFFECT}
        more |= {} if is_plain else {"layout": layout}
        calls = [[one.tool_calls, one.tool_call_id] for one in dialogue]
        more |= {"calls": calls} if any(map(any, calls)) else {}
        limits = [one.max_pixels for one in media_in(dialogue)]
        more |= {"pixels": limits} if any(limits) else {}
        more |= {"pages": request.pages} if request.pages else {}
        contents = [request.question, [[*map(self._of, own)] for own in by_kind]]
        if options.temperature and options.seed is None:  # equal requests are separate draws
            self.samples[same := json.dumps([*contents, more])] += 1
            more["sample"] = self.samples[same]
        media = tuple(self._of(medium.source) for medium in media_in(dialogue))
        return request._replace(contents=json.dumps([*contents, more] if more else contents), media=media)


def _layout(message: Message) -> tuple[str, list[str | int]]:
    """As the digests spell it."""
    return message.role, [KINDS.index(part.kind) if isinstance(part, Medium) else part for part in message.parts]


def _media_digest(source: object) -> str:
    """An address stands for itself. A file that cannot be read is reported when its request's turn comes."""
    if isinstance(source, Path):
        with suppress(InputError):
            return digest_of(source)
    return short_digest(str(source))
