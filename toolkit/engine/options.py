"""What a request may say beside its messages. Python, the commands and the server all read it here."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

from leanvlm.models.pruning.methods import Pruning
from leanvlm.processors.chat_message import Dialogue, media_in
from leanvlm.utils.checks import InputError, is_integer, require_count, require_known, require_valid_text

from ..storage.files import Json
from .structured_output import grammar_for

MOST_STOPS, LONGEST_STOP = 16, 1000
RANGES = {"temperature": (0, 100), "top_p": (0, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "stop_strings": "stop",
    "response_format": "schema",
}
# Well-known fields of OpenAI's API, vLLM and transformers that we do not honour, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences", "repetition_penalty"), (1,)),
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "echo", "ignore_eos", "use_beam_search"), (0,)),
    **dict.fromkeys(("min_p", "min_tokens", "min_new_tokens", "min_length", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words", "bad_words_ids"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logit_bias", "generation_config", "chat_template_kwargs"), ({},)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("max_length", "eos_token_id", "reasoning_effort", "web_search_options", "chat_template"), ()),
    "modalities": (["text"],),
}
# Those of them that a checkpoint's generation config may set, and the options of `generate` that turn them off again.
TURNING_OFF: dict[str, Json] = {
    "repetition_penalty": {"repetition_penalty": 1.0},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 0},
    **dict.fromkeys(("min_tokens", "min_new_tokens", "min_length"), {"min_new_tokens": 0, "min_length": 0}),  # noqa: RUF024
    **dict.fromkeys(("bad_words", "bad_words_ids"), {"bad_words_ids": None}),  # noqa: RUF024
}


@dataclass(frozen=True)
class RequestOptions:
    """docs/python.md explains the fields. `max_new_tokens` and `pruning` are by default the engine's."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: tuple[str, ...] = ()
    schema: Json | None = None
    pruning: Pruning | None = None
    draft: str | None = None
    full_resolution: bool = False
    allow_repetition: bool = False
    cache_salt: str | None = None
    turned_off: tuple[str, ...] = ()  # the fields of `TURNING_OFF` that it gives

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_count("max_new_tokens", self.max_new_tokens)
        require_count("top_k", self.top_k, least=0)
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
                raise InputError(f"{name} must be a number from {least} to {most}; got {value!r:.80}.")
        if self.seed is not None and not is_integer(self.seed):
            raise InputError(f"seed must be a whole number; got {self.seed!r:.80}.")
        if not isinstance(self.stop, tuple) or len(self.stop) > MOST_STOPS or not all(map(_is_stop, self.stop)):
            raise InputError(
                f"stop is a text of 1 to {LONGEST_STOP} characters, or a list of at most {MOST_STOPS}; "
                f"got {self.stop!r:.80}."
            )
        if self.draft is not None and not isinstance(self.draft, str):
            raise InputError(f"draft is the text that the answer probably repeats; got {self.draft!r:.80}.")
        require_valid_text(self.draft or "", "draft")
        for name in ("full_resolution", "allow_repetition"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is true or false; got {getattr(self, name)!r:.80}.")
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt is a text; got {self.cache_salt!r:.80}.")
        if self.schema is not None:
            grammar_for(self.schema)

    @classmethod
    def read(cls, request: Mapping[str, object], defaults: Self | None = None) -> Self:
        """The options among a request's fields, over `defaults`. Null counts as absent.

        A well-known field that we do not honour is refused. All others are the caller's to check.
        """
        given = {name: value for name, value in request.items() if value is not None}
        for name in given.keys() & UNSUPPORTED.keys():
            if given[name] not in UNSUPPORTED[name]:
                raise InputError(f"{name!r} is not supported. Leave it out. These are: {', '.join(OWN_FIELDS)}.")
        values = _own_values(given)
        if isinstance(stop := values.get("stop"), str | list):
            values["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        if values.get("top_k") == -1:  # vLLM's way to turn it off
            values["top_k"] = 0
        values = vars(defaults or cls()) | values
        values["turned_off"] = tuple(sorted({*values["turned_off"], *(given.keys() & TURNING_OFF.keys())}))
        samples = given.get("do_sample", values["top_p"] != 1 or values["top_k"] != 0)
        if not isinstance(samples, bool):
            raise InputError(f"do_sample is true or false; got {samples!r:.80}.")
        if given.get("do_sample") is False and given.get("temperature"):
            raise InputError("do_sample is false, but a temperature above 0 samples. Leave out one of them.")
        if given.get("do_sample") is False:
            values["temperature"] = 0.0
        elif samples and "temperature" not in given and given.keys() & {"do_sample", "top_p", "top_k"}:
            values["temperature"] = values["temperature"] or 1.0
        return cls(**values)

    def for_dialogue(self, dialogue: Dialogue) -> Self:
        """These, with the full resolution that one of its images may ask for."""
        return replace(self, full_resolution=True) if any(one.is_detailed for one in media_in(dialogue)) else self

    @property
    def overrides(self) -> Json:
        """The options of `generate` that go before the checkpoint's own."""
        return {option: value for name in self.turned_off for option, value in TURNING_OFF[name].items()}

    @property
    def changes_scores(self) -> bool:
        return bool(self.temperature or self.presence_penalty or self.frequency_penalty) or self.schema is not None


OWN_FIELDS = tuple(field.name for field in fields(RequestOptions) if field.name != "turned_off")
OPTION_FIELDS = (*OWN_FIELDS, *SYNONYMS, "do_sample")  # all that `read` honours


def split_options(keywords: Mapping[str, object]) -> tuple[RequestOptions, Json]:
    """Keywords of a Python call: the request's options, and those that go to transformers' `generate` as they are."""
    theirs = set[str]()
    if "do_sample" in keywords and keywords.get("seed") is None:  # sampling by transformers' rules and defaults
        theirs |= {"do_sample", "temperature", "top_p", "top_k"}
    if "tokenizer" in keywords:
        theirs.add("stop_strings")
    if keywords.get("max_new_tokens", 0) is None:  # leaves the limit to `max_length`
        theirs.add("max_new_tokens")
    ours = {name: value for name, value in keywords.items() if name in OPTION_FIELDS and name not in theirs}
    return RequestOptions.read(ours), {name: value for name, value in keywords.items() if name not in ours}


def _own_values(given: Json) -> Json:
    values, spelled = dict[str, object](), dict[str, str]()
    for name in (name for name in given if name in OWN_FIELDS or name in SYNONYMS):
        own, value = SYNONYMS.get(name, name), _schema_of(given[name]) if name == "response_format" else given[name]
        if own in values and values[own] != value:
            raise InputError(f"{spelled[own]!r} and {name!r} are the same option, but differ. Give one of them.")
        values[own], spelled[own] = value, name
    return values


def _schema_of(response_format: object) -> object:
    example = json.dumps({"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}})
    if not isinstance(response_format, Mapping):
        raise InputError(f"response_format is an object, such as {example}; got {response_format!r:.80}.")
    require_known(kind := str(response_format.get("type")), ("text", "json_object", "json_schema"), "response_format")
    if kind != "json_schema":
        return None if kind == "text" else response_format.get("schema", {"type": "object"})
    named = response_format.get("json_schema")
    if not isinstance(named, Mapping) or named.get("schema") is None:
        raise InputError(f"This response_format has no schema. Write {example}.")
    return named["schema"]


def _is_stop(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= LONGEST_STOP
