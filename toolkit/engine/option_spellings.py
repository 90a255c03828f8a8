"""From the fields of OpenAI's API and of vLLM, as JSON has them, to the values of `RequestOptions`."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from leanvlm.utils.checks import InputError, require_known

MOST_BIASES = 1024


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


def _draft_of(prediction: object) -> object:
    content = prediction.get("content") if isinstance(prediction, Mapping) else None
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise InputError(f'prediction is like {{"type": "content", "content": "..."}}; got {prediction!r:.80}.')
    return content


def _max_pixels_of(options: object) -> object:
    if not isinstance(options, Mapping) or options.keys() - {"max_pixels"}:
        raise InputError(f'Of mm_processor_kwargs, only {{"max_pixels": N}} is supported; got {options!r:.80}.')
    return options.get("max_pixels")


def _biases_of(biases: object) -> dict[object, object] | None:
    """JSON has the ids as text."""
    if not isinstance(biases, Mapping) or len(biases) > MOST_BIASES:
        raise InputError(f'logit_bias has at most {MOST_BIASES} ids, as {{"42": -100}} has one; got {biases!r:.80}.')
    return {
        int(token) if re.fullmatch("[0-9]{1,9}", str(token)) else token: own for token, own in biases.items()
    } or None


READERS: dict[str, Callable[[Any], object]] = {  # from a field as JSON has it to the option's value
    "response_format": _schema_of,
    "prediction": _draft_of,
    "mm_processor_kwargs": _max_pixels_of,
    "logit_bias": _biases_of,
    "logprobs": lambda value: value if value != 0 else False,
    "ignore_eos": lambda value: value if value != 0 else False,
    "tools": lambda tools: tuple(tools) if isinstance(tools, list) else tools,
    "chat_template_kwargs": lambda values: None if values == {} else values,
}
