"""The versions of all stored formats, and the steps that bring older data to today's, once, when it is opened.

The steps work on plain JSON and keep their own copy of each value, so that no later default can change their results.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import chain
from typing import Any, Literal

from .checks import InputError, is_integer

Json = dict[str, Any]
Kind = Literal["config", "processor", "settings", "answers", "checksums", "index", "journal", "work"]

FORMATS: dict[Kind, int] = {
    "config": 2,
    "processor": 1,
    "settings": 2,
    "answers": 2,
    "checksums": 1,
    "index": 2,
    "journal": 2,
    "work": 1,
}


def require_readable(kind: Kind, found: object, what: object) -> None:
    if not is_integer(found) or found not in range(1, FORMATS[kind] + 1):
        raise InputError(f"{what} is in format {found!r}, and this code reads up to {FORMATS[kind]}. Upgrade leanvlm.")


def upgraded(kind: Kind, stored: Json, what: object, key: str = "format") -> Json:
    """`stored` in today's format. Its own is under `key`, or else the first."""
    require_readable(kind, found := stored.get(key, 1), what)
    for version in range(found, FORMATS[kind]):
        stored = STEPS[kind, version](stored) | {key: version + 1}
    return stored


def text_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


# Format 2 stores every field of the pruning settings. Format 1 left out these, if they had these values.

COMMON_FIELDS = {"keep", "renumber_positions", "tower", "audio_keep", "skip_blank"}


def _left_out(settings: Json) -> Json:
    if settings.get("method") in ("sparsevlm", "auto"):
        return {"heads": None, "last_token_rates": False, "use_preset": settings.get("retained_tokens") != 96}
    return {"as_published": False} if settings.get("method") in ("pyramiddrop", "visionzip") else {}


def _with_every_field(settings: Any) -> Any:
    """Format 1 always wrote the `COMMON_FIELDS`. Settings without them are a person's, and take today's defaults."""
    return (
        _left_out(settings) | settings if isinstance(settings, dict) and settings.keys() >= COMMON_FIELDS else settings
    )


def as_hashed(settings: Json) -> Json:
    """Settings as they enter a digest, which cannot be upgraded: as format 1 spelled them."""
    left_out = _left_out(settings).items()
    return {name: value for name, value in settings.items() if (name, value) not in left_out}


def _pruning_to_2(stored: Json) -> Json:
    return stored | {"pruning": _with_every_field(stored["pruning"])} if "pruning" in stored else stored


def _journal_to_2(stored: Json) -> Json:
    if not isinstance(named := stored["setup"].get("pruning"), dict):
        return stored
    return stored | {
        "setup": stored["setup"] | {"pruning": {name: _with_every_field(one) for name, one in named.items()}}
    }


STEPS: dict[tuple[Kind, int], Callable[[Json], Json]] = {
    ("config", 1): _pruning_to_2,
    ("settings", 1): _pruning_to_2,
    ("index", 1): _pruning_to_2,
    ("journal", 1): _journal_to_2,
}

# An answer of format 1 has only digests of its settings and its request, so it is upgraded beside the run's own.

FIRST_TOWER = {"tiles": None, "detail_loss": 0.025, "merge_below": 0.04, "merge_scenes_below": 0.3}
SECOND_TOWER = FIRST_TOWER | {
    "merge_tiles_below": 0.07,
    "merge_scenes_below": 0.2,
    "scene_tiles": 2,
    "in_processor": True,
}
QWEN_TOWER = {"tiles": None, "detail_loss": 0.0, "merge_below": 0.0, "merge_scenes_below": 0.0, "pixelprune": True}
RECIPES_OF_1: tuple[Json, ...] = (  # all that `auto` has meant
    {"tower": FIRST_TOWER},
    {"tower": SECOND_TOWER},
    {"tower": SECOND_TOWER | {"reuse_below": 0.08}},
    {"tower": QWEN_TOWER},
    {"tower": None, "keep": None, "retained_tokens": 192, "renumber_positions": False},
    {"tower": None, "keep": None, "retained_tokens": 192, "renumber_positions": True},
)
VARIANTS_OF_1: dict[str, Json] = {  # the other defaults that have changed
    "pyramiddrop": {"renumber_positions": False, "as_published": False},
    "visionzip": {"renumber_positions": False, "as_published": False},
    "divprune": {"renumber_positions": False},
    "sparsevlm": {"use_preset": False},
    "auto": {"use_preset": False},
}
LIMIT_OF_1 = 256  # the default of `max_new_tokens`
UNHASHED_OPTIONS = ("full_resolution", "turned_off")


def upgraded_answers(answers: Sequence[Json], asked: Json, requests: Sequence[str]) -> list[Json]:
    """An answer whose settings or request are not found stays in format 1, until a run has them.

    Args:
        asked: The run's settings.
        requests: The JSON of which each request's `content` is the digest.
    """
    if all(answer["format"] > 1 for answer in answers):
        return [*answers]
    settings = {text_digest(json.dumps(as_hashed(one), sort_keys=True)): one for one in _meanings(asked)}
    contents = {text_digest(spelled(one)): text_digest(one) for spelled in (_without_unhashed, str) for one in requests}
    results, start = [], 0
    for answer in answers:
        if answer["format"] == 1:
            made_from = dict(answer["made_from"])
            if own := _with_every_field(made_from.get("settings")) or settings.get(made_from.get("pruning", "")):
                made_from["settings"] = own
            if "content" not in made_from and (place := _place_of(answer, requests, start)) is not None:
                made_from["content"], start = text_digest(requests[place]), place
            if own and made_from.get("content") in contents:
                if "settings" not in answer["made_from"]:  # these came with the hashing of all options
                    made_from["content"] = contents[made_from["content"]]
                made_from.pop("pruning", None)
                answer = answer | {"format": 2}
            answer = answer | {"made_from": made_from}
        results.append(answer)
    return results


def _meanings(asked: Json) -> Iterator[Json]:
    """The settings that the same flags gave."""
    for recipe in ({}, *(RECIPES_OF_1 if asked["method"] == "auto" else ())):
        yield asked | recipe
        yield asked | recipe | VARIANTS_OF_1.get(asked["method"], {})


def _without_unhashed(request: str) -> str:
    question, media, *more = json.loads(request)
    options = {name: value for own in more for name, value in own.items() if name not in UNHASHED_OPTIONS}
    return json.dumps([question, media, options] if options else [question, media])


def _place_of(answer: Json, requests: Sequence[str], start: int) -> int | None:
    """Its only digest covers its id, which by default was its line. So each request is tried with that id.

    The search goes on from the last match, so an answer that has kept its neighbour is found at once.
    """
    opening, digest = f"[{json.dumps(answer.get('id'), sort_keys=True)}, ", answer["made_from"].get("request")
    places = chain(range(start, len(requests)), range(start))
    return next((place for place in places if text_digest(opening + requests[place][1:]) == digest), None)
