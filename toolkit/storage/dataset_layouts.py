"""The fields of POPE's and LLaVA's files, under our names."""

import re
from collections.abc import Mapping, Sequence

from leanvlm.utils.checks import InputError

from .files import Json

LAYOUT_FIELDS = ("question_id", "text", "label", "conversations")
OWN_LAYOUT = {"question", "prompt", "messages", "audio", "audios"}  # beside these, those are the user's own fields
SPEAKERS = {"human": "user", "gpt": "assistant"}
PLACEHOLDER = re.compile(r"\n?<(image|audio|video)>\n?")


def with_own_names(fields: Json) -> Json:
    if fields.keys() & OWN_LAYOUT:
        return fields
    fields = ({"id": fields["question_id"]} if "question_id" in fields else {}) | fields
    if "conversations" in fields:
        return fields | {"messages": _messages(fields["conversations"])}
    if isinstance(text := fields.get("text"), str):
        return fields | {"prompt": without_placeholders(text)}
    return fields


def is_pope(fields: Json) -> bool:
    return "text" in fields and "label" in fields and not fields.keys() & OWN_LAYOUT


def without_placeholders(text: str) -> str:
    return PLACEHOLDER.sub(" ", text).strip()


def _messages(turns: object) -> list[Json]:
    if not isinstance(turns, list) or not turns or not all(map(_is_turn, turns)):
        raise InputError(f"""'conversations' is a list, as [{{"from": "human", "value": "..."}}]; got {turns!r:.80}.""")
    return [{"role": SPEAKERS.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in turns]


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(name), str) for name in ("from", "value"))


def with_media(messages: Sequence[Json], media: Mapping[str, Sequence[str]]) -> list[Json]:
    """Each name takes the place of an `<image>` or a bare `{"type": "image"}`, and so for the other kinds.

    The names of a kind that has no placeholder go before the user's first words.
    """
    contents = [_parts(message.get("content"), media) for message in messages]
    first = next((own for own, one in zip(contents, messages, strict=True) if one.get("role") == "user"), contents[0])
    for kind, names in reversed([*media.items()]):
        places = [part for own in contents for part in own if isinstance(part, dict) and _is_bare(part, kind)]
        if places and len(places) != len(names):
            raise InputError(f"it names {len(names)} {kind} files for {len(places)} <{kind}>. Give as many of each.")
        if not places:
            first[:0] = places = [{"type": kind} for _ in names]
        for part, name in zip(places, names, strict=True):
            part[kind] = name
    return [message | {"content": own} for message, own in zip(messages, contents, strict=True)]


def _is_bare(part: Json, kind: str) -> bool:
    return part.get("type") == kind and all(part[name] is None for name in part.keys() - {"type", "index"})


def _parts(content: object, media: Mapping[str, Sequence[str]]) -> list[object]:
    """A tag is a placeholder if it is `<image>`, or if there are media of its kind."""
    if isinstance(content, list):
        return [dict(part) if isinstance(part, dict) else part for part in content]
    if not isinstance(content, str):
        return [{"type": "text", "text": content}]
    kinds = "|".join(kind for kind, names in media.items() if names or kind == "image")
    pieces = enumerate(re.split(rf"\n?<({kinds})>\n?", content))
    return [{"type": piece} if place % 2 else {"type": "text", "text": piece} for place, piece in pieces if piece]
