"""From the fields of one record to a conversation and its options."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from leanvlm.processors.chat_message import Dialogue, Medium, map_media
from leanvlm.processors.media.media_sources import is_base64
from leanvlm.utils.checks import InputError

from ..engine.messages import Sources, has_system, parse_messages, with_question, with_system
from ..engine.options import OPTION_FIELDS, UNSUPPORTED, RequestOptions
from ..storage.dataset_layouts import LAYOUT_FIELDS, with_media
from ..storage.files import Json, file_named, read_json, refuse_slips
from .request import Defaults

Locate = Callable[[str], str | Path]

MEDIA_FIELDS = {
    "image": ("image", "images"),
    "audio": ("audio", "audios"),
    "video": ("video", "videos"),
}  # as `Sources`
SYSTEM_FIELDS = ("system", "system_prompt")
BASIC_FIELDS = ("id", "question", "prompt", *(name for names in MEDIA_FIELDS.values() for name in names))
FIELDS = (*BASIC_FIELDS, *SYSTEM_FIELDS, *OPTION_FIELDS, *LAYOUT_FIELDS, *UNSUPPORTED, "messages", "model")
TEXT_FIELDS = {"draft", "prediction", "reasoning_effort"}
JSON_FIELDS = ({*OPTION_FIELDS, *UNSUPPORTED} - TEXT_FIELDS) | {"messages", "conversations"}  # in a table's cells
COUNTS = ["max_new_tokens", "max_tokens", "max_completion_tokens", "min_tokens"]
COUNTS += ["top_k", "seed", "n", "top_logprobs", "max_pixels"]
EXAMPLE = '{"image": "a.png", "question": "..."}'
LEAST_LETTERS = 9  # a user's own field may resemble a shorter option by chance, as "speed" does "seed"


def check_names(fields: Json, model: str | None) -> None:
    options = [name for name in (*SYSTEM_FIELDS, *OPTION_FIELDS) if name not in ("prediction", "n")]
    own = {name: value for name, value in fields.items() if name not in FIELDS}
    likely = (*BASIC_FIELDS, *(name for name in options if len(name) >= LEAST_LETTERS))
    refuse_slips(own, [name for name in likely if name not in fields])
    if name := next((name for name in own if name.lower() in (*options, "messages")), None):
        raise InputError(f"unknown field {name!r}. Did you mean {name.lower()!r}?")
    if model is not None and fields.get("model") not in (None, "", model):
        raise InputError(
            f"it asks for the model {fields['model']!r:.80}, and --model is {model}. Remove or rename that."
        )


def options_of(fields: Json, defaults: RequestOptions, find: Callable[[str], Path]) -> RequestOptions:
    """A `schema` may be a file's name, which `find` looks up. A count may be 16.0, as pandas writes it."""
    fields = fields | {
        name: int(one) for name in COUNTS if isinstance(one := fields.get(name), float) and one.is_integer()
    }
    if not isinstance(fields.get("prediction"), dict):  # many data sets have a column of that name
        fields = fields | {"prediction": None}
    if isinstance(fields.get("schema"), str):
        fields = fields | {"schema": read_schema(fields["schema"], find)}
    return RequestOptions.read(fields, defaults)


def read_schema(given: str, find: Callable[[str], Path]) -> object:
    try:
        schema = json.loads(given) if given.lstrip().startswith("{") else read_json(find(given))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The schema is not valid JSON ({error}). Correct it, or give a file's name.") from error
    if not isinstance(schema, dict):
        raise InputError(f'{given} holds no JSON Schema. Write an object, such as {{"type": "object"}}.')
    return schema


def source_named(name: str, listed_in: Path, folder: Path | None = None) -> str | Path:
    """A file, relative to `folder` or else to the list; or an address or base64, as it is."""
    if "://" in name or name.startswith("data:"):
        return name
    file = file_named(name, listed_in, folder)
    return name if is_base64(name) and not os.path.isfile(file) else file  # noqa: PTH113 - Path raises on long text


def dialogue_of(fields: Json, defaults: Defaults, locate: Locate) -> Dialogue:
    """Its own `messages` replace the default history. A question, with its media, comes after either."""
    has_question = "prompt" in fields or "question" in fields
    history = history_of(fields, locate, takes_media=not has_question)
    if "messages" not in fields:  # it has at most a system prompt
        history = [*history, *(one for one in defaults.history if not (history and one.role == "system"))]
    history = with_system(history, defaults.system)
    if "messages" in fields and not has_question:
        continues = fields.get("continue_final_message", defaults.options.continue_final_message)
        return history if continues else _ending_in_a_question(history, has_reference="conversations" in fields)
    if "messages" not in fields:
        _require_media(fields)
    sources = Sources(*([*map(locate, names)] for names in _media_names(fields).values()))
    question = fields.get("prompt", fields.get("question", "" if sources.clips else None))
    if not isinstance(question, str):
        raise InputError("'question' is missing or not text. Give it as text.")
    return with_question(history, sources.as_parts(), question if "prompt" in fields else question.strip())


def history_of(fields: Json, locate: Locate, takes_media: bool) -> Dialogue:
    """Its `messages` and its system prompt. With `takes_media`, the media of its other fields go into them."""
    history: Dialogue = ()
    media = _media_names(fields)
    if "messages" in fields:
        messages = fields["messages"]
        if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
            raise InputError(
                f"""'messages' is a list, as [{{"role": "user", "content": "..."}}]; got {messages!r:.80}."""
            )
        messages = with_media(messages, media) if takes_media and any(media.values()) else messages
        history = map_media(parse_messages(messages), lambda medium: _located(medium, locate))
    for name in (name for name in SYSTEM_FIELDS if name in fields):
        if not isinstance(fields[name], str):
            raise InputError(f"{name!r} must be text; got {fields[name]!r:.80}.")
        if has_system(history) and fields[name]:
            raise InputError(f"it has a system prompt beside {name!r}. Give one of them.")
        history = with_system(history, fields[name])
    return history


def _located(medium: Medium, locate: Locate) -> Medium:
    if not isinstance(medium.source, str) or not medium.source.strip():
        raise InputError(f"A message's image, audio or video must be a file's name; got {medium.source!r:.80}.")
    return medium._replace(source=locate(medium.source))


def _ending_in_a_question(dialogue: Dialogue, has_reference: bool) -> Dialogue:
    """LLaVA's conversations end with the answer that is sought."""
    if has_reference and dialogue[-1].role == "assistant":
        dialogue = dialogue[:-1]
    if not dialogue or dialogue[-1].role not in ("user", "tool"):
        raise InputError("There is nothing to answer. End the messages with the user's, or add a 'question'.")
    return dialogue


def _require_media(fields: Json) -> None:
    if not any(name in fields for names in MEDIA_FIELDS.values() for name in names):
        raise InputError(f"""it names no image, audio or video. Write {EXAMPLE}, or "images": [] for text alone.""")


def _media_names(fields: Json) -> dict[str, list[str]]:
    return {kind: [name for field in own for name in _listed(fields, field)] for kind, own in MEDIA_FIELDS.items()}


def _listed(fields: Json, field: str) -> list[str]:
    given = fields.get(field, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{field!r} must be a file's name, or a list of them; got {json.dumps(given):.80}.")
    return names
