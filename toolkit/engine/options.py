"""What a request may say beside its messages. Python, the commands and the server all read it here."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import inf
from numbers import Real
from typing import Self

from leanvlm.models.pruning.methods import Pruning
from leanvlm.processors.chat_message import Dialogue, media_in
from leanvlm.utils.checks import InputError, is_integer, require_count, require_known, require_valid_text

from ..storage.files import Json
from .messages import LOW_DETAIL_PIXELS
from .option_spellings import READERS
from .structured_output import grammar_for
from .tools import call_schema, check_tools, required_tools

MOST_STOPS, LONGEST_STOP = 16, 1000
RANGES = {"temperature": (0, 100), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
RANGES |= {"top_p": (0, 1), "min_p": (0, 1)}
COUNTS = {"top_k": (0, inf), "min_tokens": (0, inf), "top_logprobs": (0, 20), "n": (1, 16)}
FLAGS = ["full_resolution", "allow_repetition", "logprobs", "ignore_eos", "skip_special_tokens"]
FLAGS += ["parallel_tool_calls", "continue_final_message"]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
SYNONYMS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "stop_strings": "stop",
    "response_format": "schema",
    "prediction": "draft",
    "mm_processor_kwargs": "max_pixels",
}
# Well-known fields of OpenAI's API, vLLM and transformers that we do not honour, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("best_of", "num_beams", "num_return_sequences", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("prompt_logprobs", "echo", "use_beam_search", "include_stop_str_in_output"), (0,)),
    **dict.fromkeys(("min_new_tokens", "min_length", "no_repeat_ngram_size", "spaces_between_special_tokens"), (0,)),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "bad_words_ids"), ([],)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("max_length", "eos_token_id", "web_search_options", "chat_template"), ()),
    "function_call": ("none", "auto"),
    "generation_config": ({},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
# The fields that a checkpoint's generation config may set, and the options of `generate` that turn them off again.
TURNING_OFF: dict[str, Json] = {
    "repetition_penalty": {"repetition_penalty": 1.0},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 0},
    **dict.fromkeys(("min_tokens", "min_new_tokens", "min_length"), {"min_new_tokens": 0, "min_length": 0}),  # noqa: RUF024
    **dict.fromkeys(("bad_words", "bad_words_ids"), {"bad_words_ids": None}),  # noqa: RUF024
}
NEUTRAL = {"repetition_penalty": 1, "min_tokens": 0}  # with other values, these are options of ours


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
    n: int = 1
    logprobs: bool = False
    top_logprobs: int = 0
    logit_bias: Mapping[int, float] | None = None
    min_p: float = 0.0
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = False
    max_pixels: int | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    low_resolution: bool = False  # whether all of its images ask for that
    turned_off: tuple[str, ...] = ()  # the fields of `TURNING_OFF` that it gives

    def __post_init__(self) -> None:
        self._check_numbers()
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
        for name in FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is true or false; got {getattr(self, name)!r:.80}.")
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt is a text; got {self.cache_salt!r:.80}.")
        if self.reasoning_effort is not None:
            require_known(str(self.reasoning_effort)[:80], EFFORTS, "reasoning_effort")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise InputError(f"chat_template_kwargs is an object; got {self.chat_template_kwargs!r:.80}.")
        check_tools(self.tools, self.tool_choice)
        if self.schema is not None and self.required_tools:
            raise InputError("A required tool and a schema both say what the answer is. Give one of them.")
        if self.answer_schema is not None:
            grammar_for(self.answer_schema)
            if self.ignore_eos or self.continue_final_message:
                raise InputError(
                    "A schema or a required tool gives a whole answer. Leave out ignore_eos and continuing."
                )

    def _check_numbers(self) -> None:
        for name in ("max_new_tokens", "max_pixels"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name, (least, most) in COUNTS.items():
            require_count(name, getattr(self, name), int(least))
            _require_number(name, getattr(self, name), least, most)
        for name, (least, most) in RANGES.items():
            _require_number(name, getattr(self, name), least, most)
        if self.repetition_penalty is not None:
            _require_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        for token, bias in (self.logit_bias or {}).items():
            require_count("A token's id in logit_bias", token, least=0)
            _require_number("A logit_bias", bias, -100, 100)
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs. Set that to true.")
        if self.min_tokens > (self.max_new_tokens or inf):
            raise InputError(f"min_tokens is {self.min_tokens}, over the limit of {self.max_new_tokens}. Lower it.")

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
        if given.get("add_generation_prompt") is bool(given.get("continue_final_message")):
            raise InputError("add_generation_prompt is false exactly if continue_final_message is true. Leave it out.")
        values = vars(defaults or cls()) | values
        turned_off = {
            name for name in given.keys() & TURNING_OFF.keys() if given[name] == NEUTRAL.get(name, given[name])
        }
        values["turned_off"] = tuple(sorted({*values["turned_off"], *turned_off}))
        values["tool_choice"] = (
            "auto" if values["tool_choice"] == "none" and not values["tools"] else values["tool_choice"]
        )
        if "repetition_penalty" in turned_off:
            values["repetition_penalty"] = None
        samples = given.get("do_sample", values["top_p"] != 1 or values["top_k"] != 0 or values["min_p"] != 0)
        if not isinstance(samples, bool):
            raise InputError(f"do_sample is true or false; got {samples!r:.80}.")
        if given.get("do_sample") is False and given.get("temperature"):
            raise InputError("do_sample is false, but a temperature above 0 samples. Leave out one of them.")
        if given.get("do_sample") is False:
            values["temperature"] = 0.0
        elif samples and "temperature" not in given and given.keys() & {"do_sample", "top_p", "top_k", "min_p"}:
            values["temperature"] = values["temperature"] or 1.0
        return cls(**values)

    def for_dialogue(self, dialogue: Dialogue) -> Self:
        """These, with the full resolution that one of its images may ask for, or the low one that all may."""
        images = [one for one in media_in(dialogue) if one.kind == "image"]
        if images and all(one.max_pixels == LOW_DETAIL_PIXELS for one in images):
            return replace(self, low_resolution=True)
        return replace(self, full_resolution=True) if any(one.is_detailed for one in media_in(dialogue)) else self

    @property
    def overrides(self) -> Json:
        """The options of `generate` that go before the checkpoint's own."""
        own = {} if self.repetition_penalty is None else {"repetition_penalty": float(self.repetition_penalty)}
        return {option: value for name in self.turned_off for option, value in TURNING_OFF[name].items()} | own

    @property
    def required_tools(self) -> list[Json]:
        return required_tools(self.tools, self.tool_choice)

    @property
    def answer_schema(self) -> Json | None:
        return call_schema(functions) if (functions := self.required_tools) else self.schema

    @property
    def changes_scores(self) -> bool:
        changes = self.temperature, self.presence_penalty, self.frequency_penalty, self.logit_bias, self.min_tokens
        return any(changes) or self.schema is not None or bool(self.required_tools)


OWN_FIELDS = tuple(field.name for field in fields(RequestOptions) if field.name not in ("turned_off", "low_resolution"))
OPTION_FIELDS = (*OWN_FIELDS, *SYNONYMS, "do_sample", "add_generation_prompt")  # all that `read` honours


def _require_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least} to {most}; got {value!r:.80}.")


def split_options(keywords: Mapping[str, object]) -> tuple[RequestOptions, Json]:
    """Keywords of a Python call: the request's options, and those that go to transformers' `generate` as they are."""
    theirs = set[str]()
    if "do_sample" in keywords and keywords.get("seed") is None:  # sampling by transformers' rules and defaults
        theirs |= {"do_sample", "temperature", "top_p", "top_k", "min_p"}
    if "tokenizer" in keywords:
        theirs.add("stop_strings")
    if keywords.get("max_new_tokens", 0) is None:  # leaves the limit to `max_length`
        theirs.add("max_new_tokens")
    ours = {name: value for name, value in keywords.items() if name in OPTION_FIELDS and name not in theirs}
    return RequestOptions.read(ours), {name: value for name, value in keywords.items() if name not in ours}


def _own_values(given: Json) -> Json:
    values, spelled = dict[str, object](), dict[str, str]()
    for name in (name for name in given if name in OWN_FIELDS or name in SYNONYMS):
        own, value = SYNONYMS.get(name, name), READERS[name](given[name]) if name in READERS else given[name]
        if value is None and name != "response_format":  # plain text overrides a default schema
            continue
        if own in values and values[own] != value:
            raise InputError(f"{spelled[own]!r} and {name!r} are the same option, but differ. Give one of them.")
        values[own], spelled[own] = value, name
    return values


def _is_stop(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= LONGEST_STOP


PLAIN = RequestOptions()
