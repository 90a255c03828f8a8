"""Telling an answer's tool calls from its text, as the answer comes."""

import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers import ProcessorMixin

from ..storage.files import Json


class ToolCall(NamedTuple):
    name: str
    arguments: Json


class TextReader:
    """For an answer that calls no tools."""

    def feed(self, piece: str) -> str:
        """The part of the answer's next piece that is known to be text."""
        return piece

    def finish(self, answer: str) -> tuple[str, list[ToolCall]]:
        """The whole answer's text and its calls."""
        return answer, []


class RequiredCallReader(TextReader):
    """For an answer that follows `call_schema`. One that was cut is only text."""

    def feed(self, piece: str) -> str:
        return ""

    def finish(self, answer: str) -> tuple[str, list[ToolCall]]:
        try:
            return "", [ToolCall(**json.loads(answer))]
        except (ValueError, RecursionError):
            return answer, []


class TemplateReader(TextReader):
    """By transformers' parser. If a call is cut, is malformed or names no tool, the whole answer is text."""

    def __init__(self, tokenizer: Any, template: Json, tools: Sequence[Json]) -> None:
        self.parser = tokenizer.get_response_parser(template, prefix="", tools=[*tools])
        self.names = {one["function"]["name"] for one in tools}
        self.text, self.has_region, self.is_broken = "", False, False

    def feed(self, piece: str) -> str:
        """Nothing is passed on from the first call on, which may yet turn out to be text."""
        try:
            events = [] if self.is_broken else self.parser.feed(piece)
        except (ValueError, KeyError, TypeError):
            events, self.is_broken = [], True
        return self._text_of(events)

    def finish(self, answer: str) -> tuple[str, list[ToolCall]]:
        try:
            message, events = self.parser.finalize()
            functions = [one["function"] for one in message["tool_calls"]]
            calls = [ToolCall(one["name"], one.get("arguments") or {}) for one in functions]
            are_valid = all(one.name in self.names and isinstance(one.arguments, Mapping) for one in calls)
        except (ValueError, KeyError, TypeError, AttributeError):
            return answer, []
        self._text_of(events)
        return (self.text, calls) if are_valid and not self.is_broken else (answer, [])

    def _text_of(self, events: Sequence[Json]) -> str:
        known = len(self.text)
        for event in events:
            self.has_region |= event["field"] != "content"
            self.text += "" if self.has_region else event.get("text", "")
        return self.text[known:]


def response_template(processor: ProcessorMixin, model_type: str) -> Json | None:
    """The tokenizer's own, or else the one that transformers has for the family."""
    from transformers.cli.serving.utils import get_response_template

    config: Any = SimpleNamespace(model_type=model_type)
    return get_response_template(processor, config)
