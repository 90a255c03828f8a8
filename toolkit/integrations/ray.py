"""Answering the rows of a Ray Data set. It imports nothing of Ray."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from leanvlm.conversions.hub_source import Source
from leanvlm.models.pruning.methods import Pruning
from leanvlm.processors.chat_message import Medium
from leanvlm.utils.checks import InputError

from ..batch.batching import BatchRunner
from ..batch.request import Request
from ..batch.table import Outcomes
from ..defaults import BATCH_SIZE
from ..engine.engine import Engine
from ..engine.messages import parse_messages, with_question
from ..engine.options import OPTION_FIELDS, RequestOptions
from ..runtime.cluster import keep_usage_private
from ..runtime.hardware import cause_of

NO_REPLY = {"answer": "", "finish_reason": "", "prompt_tokens": 0, "new_tokens": 0, "error": ""}  # Arrow needs types

keep_usage_private()


class Answerer:
    """A callable class for `map_batches`. It adds the columns of `NO_REPLY`, and a bad row only gets an `error`.

    A row has `image` or `images` and a `question`, or `messages`. Columns such as `max_new_tokens` set its options.

    Args:
        question: For the rows that have none.
        options: The options of the rows that have none of their own.
        batch_size: The most rows that run together.
        **kwargs: Go to `Engine`.
    """

    def __init__(
        self,
        model: Source,
        pruning: Pruning | None = None,
        *,
        question: str | None = None,
        options: Mapping[str, object] | None = None,
        batch_size: int = BATCH_SIZE,
        **kwargs: Any,
    ) -> None:
        self.question, self.options = question, RequestOptions.read(options or {})
        self.runner = BatchRunner(Engine(model, pruning, **kwargs), batch_size)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        outcomes: Outcomes = {}
        for some in self.runner.answer([self._request(*pair) for pair in enumerate(rows)]):
            outcomes |= some
        by_row = [{**NO_REPLY, **outcomes[number]} for number in range(len(rows))]
        kinds = {name: object if isinstance(value, str) else int for name, value in NO_REPLY.items()}
        return {**batch, **{name: np.array([row[name] for row in by_row], kind) for name, kind in kinds.items()}}

    def _request(self, number: int, row: Mapping[str, Any]) -> Request:
        request = Request(number, f"row {row['id']}" if "id" in row else "this row", number)
        try:
            fields = {name: _plain(row[name]) for name in row.keys() & {*OPTION_FIELDS, "messages", "question"}}
            messages, schema = fields.get("messages"), fields.get("schema")
            dialogue = (
                parse_messages(json.loads(messages) if isinstance(messages, str) else messages) if messages else []
            )
            images = [*(() if row.get("images") is None else row["images"]), row.get("image")]
            media = [Medium("image", one) for one in images if one is not None]
            if question := fields.get("question") or (None if dialogue and not media else self.question):
                dialogue = [*with_question(dialogue, media, question)]
            elif media or not dialogue:
                raise InputError("it has no question. Give a column 'question' or 'messages', or Answerer a question.")
            fields["schema"] = json.loads(schema) if isinstance(schema, str) else schema
            return request._replace(dialogue=dialogue, options=RequestOptions.read(fields, self.options))
        except Exception as error:
            return request._replace(error=cause_of(error))


def _plain(value: object) -> Any:
    """Python's own values. In a column of whole numbers, one that is missing makes it NaN and the others floats."""
    if isinstance(value, np.ndarray | list):
        return [*map(_plain, value)]
    if isinstance(value, dict):
        return {name: _plain(one) for name, one in value.items() if one is not None}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and (value != value or value.is_integer()):
        return None if value != value else int(value)
    return value
