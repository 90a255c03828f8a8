"""Tools as OpenAI's API spells them: their definitions, earlier calls, and the schema of a call that is required."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from leanvlm.processors.chat_message import Dialogue, Message, media_in
from leanvlm.utils.checks import InputError

from ..storage.files import Json

MOST_TOOLS = 128
NAME = re.compile(r"[\w.:-]{1,128}")
TOOL = '{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}'
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def check_tools(tools: object, choice: object) -> None:
    if not isinstance(tools, tuple) or len(tools) > MOST_TOOLS:
        raise InputError(f"tools is a list of at most {MOST_TOOLS}, each like {TOOL}; got {tools!r:.80}.")
    names = [_function_of(one, f"A tool is like {TOOL}")["name"] for one in tools]
    if len({*names}) < len(names):
        raise InputError("Two tools have the same name. Give each its own.")
    if not all(isinstance(one["function"].get("parameters") or {}, Mapping) for one in tools):
        raise InputError(f"A tool's parameters are a JSON Schema, as in {TOOL}.")
    if choice not in ("auto", "none", "required"):
        example = 'tool_choice is auto, none, required or {"type": "function", "function": {"name": "f"}}'
        if (name := _function_of(choice, example)["name"]) not in names:
            raise InputError(f"tool_choice names {name!r}, which is not among the tools. Add it, or name another.")
    if choice == "required" and not tools:
        raise InputError("tool_choice is required, and there are no tools. Give some.")


def _function_of(value: object, expected: str) -> Mapping[str, Any]:
    if isinstance(value, Mapping) and value.get("type", "function") == "function":
        function = value.get("function")
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str) and NAME.fullmatch(name):
            return function
    raise InputError(f"{expected}; got {value!r:.80}.")


def read_tool_calls(calls: object) -> tuple[Json, ...]:
    """As chat templates take them, with the arguments as an object."""
    expected = 'A tool call is like {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'
    read = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        function = _function_of(call, expected)
        try:
            arguments = function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, Mapping):
            raise InputError(f"The arguments of the call of {function['name']} are not a JSON object. Correct them.")
        named = {"id": str(call["id"])} if isinstance(call, Mapping) and call.get("id") else {}
        read.append(named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return tuple(read)


def required_tools(tools: Sequence[Json], choice: str | Json) -> list[Json]:
    """The functions of which one has to be called. Empty if the model is free."""
    functions = [one["function"] for one in tools]
    if isinstance(choice, str):
        return functions if choice == "required" else []
    return [one for one in functions if one["name"] == choice["function"]["name"]]


def call_schema(functions: Sequence[Json]) -> Json:
    """An object with the name of one of them, and then its arguments. It invents none unless allowed to."""
    calls = []
    for index, function in enumerate(functions):
        parameters = function.get("parameters") or NO_PARAMETERS
        usual = NO_PARAMETERS if "properties" in parameters else {"type": "object"}
        arguments = _moved({**usual, **parameters}, f"#/$defs/{index}")
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/{index}"}}
        calls.append((arguments, NO_PARAMETERS | {"properties": properties, "required": [*properties]}))
    return {"anyOf": [call for _, call in calls], "$defs": {str(index): own for index, (own, _) in enumerate(calls)}}


def _moved(schema: Any, root: str) -> Any:
    """Its references follow it to a new place."""
    if isinstance(schema, list):
        return [_moved(one, root) for one in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {name: _moved(value, root) for name, value in schema.items()}
    is_local = isinstance(reference := schema.get("$ref"), str) and reference.startswith("#")
    return moved | {"$ref": root + schema["$ref"][1:]} if is_local else moved


def as_plain_text(dialogue: Dialogue, functions: Sequence[Json]) -> Dialogue:
    """For a template that knows no tools: calls and results become text, which names the required `functions`."""
    plain = []
    for message in dialogue:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.tool_calls]
        plain.append(_with_text(message, "\n".join(calls)))
    if functions:
        listed = json.dumps(functions, ensure_ascii=False)
        plain[-1] = _with_text(plain[-1], f"Answer in JSON, with the name and the arguments of a function: {listed}")
    return plain


def _with_text(message: Message, text: str) -> Message:
    """Its media, and then one text, since some templates write no second."""
    media, joined = media_in([message]), "\n".join(filter(None, [*message.texts, text]))
    return Message("user" if message.role == "tool" else message.role, [*media, joined] if text else message.parts)
