"""Answers that follow a JSON Schema, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from leanvlm.utils.checks import InputError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

SCHEMA_CHARACTERS, SCHEMA_OBJECTS = 100_000, 4000
SCHEMA_DEPTH, REFERENCE_DEPTH = 64, 2000  # llguidance recurses through levels and references, and overflows its stack
# Left free, a small model fills its answer with whitespace.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_for(schema: object, after_thought: bool = False) -> str:
    """A schema that cannot be enforced in full is refused."""
    if not isinstance(schema, Mapping):
        raise InputError(f'A schema is a JSON object, such as {{"type": "object"}}; got {schema!r:.80}.')
    if find_spec("llguidance") is None:
        raise InputError("Following a schema needs llguidance. Run: pip install llguidance")
    from llguidance import LLMatcher

    try:
        text = json.dumps({**schema, "x-guidance": SPACING}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}. Use only JSON's own values in it.") from error
    if len(text) > SCHEMA_CHARACTERS:
        raise InputError(f"The schema has {len(text):,} characters, and {SCHEMA_CHARACTERS:,} are allowed. Shorten it.")
    _require_shallow(json.loads(text))
    lead = r"/[ \n]{1,2}/" if after_thought else '" "'  # many models start with a space
    grammar = LLMatcher.grammar_from_lark(f"start: {lead}? answer\nanswer: %json {text}")
    if fault := LLMatcher.validate_grammar(grammar):
        raise InputError(f"The schema cannot be followed: {_first_line(fault)}. Correct or remove that part.")
    return grammar


def _require_shallow(schema: object) -> None:
    """A path through the schema follows each reference at most once, so the sum of their depths bounds it."""
    level, objects, references = [schema], 0, dict[str, int]()
    for depth in range(1, SCHEMA_DEPTH + 1):
        mappings = [one for one in level if isinstance(one, dict)]
        objects += len(mappings)
        references |= {str(one["$ref"]): depth for one in mappings if "$ref" in one}
        lists = [*map(dict.values, mappings), *(one for one in level if isinstance(one, list))]
        level = [value for values in lists for value in values]
    if level:
        raise InputError(f"The schema is nested over {SCHEMA_DEPTH} levels deep. Flatten it.")
    if objects > SCHEMA_OBJECTS:
        raise InputError(f"The schema has {objects:,} objects, and {SCHEMA_OBJECTS:,} are allowed. Shorten it.")
    if sum(references.values()) > REFERENCE_DEPTH:
        raise InputError(
            f"The schema's {len(references):,} references lie over {REFERENCE_DEPTH:,} levels deep in all. Use fewer."
        )


def grammar_tokenizer(tokenizer: PreTrainedTokenizerBase, size: int, ends: Sequence[int]) -> "LLTokenizer":
    """It takes about a second to make. `size` is the number of the model's logits."""
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)), [*ends])  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"llguidance cannot use this tokenizer: {_first_line(str(error))}. Give no schema.") from error


class SchemaMatcher:
    """One answer's place in its schema."""

    def __init__(self, schema: object, tokenizer: "LLTokenizer", after_thought: bool) -> None:
        from llguidance import LLMatcher

        self.matcher = LLMatcher(tokenizer, grammar_for(schema, after_thought), log_level=0)

    def accept(self, token: int) -> None:
        if not self.matcher.is_stopped():
            self.matcher.consume_token(token)

    def masked(self, scores: Tensor) -> Tensor:
        """Once the answer is whole, or on a fault, only the end token is left."""
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        return scores.masked_fill(allowed[: len(scores)].to(scores.device) == 0, -torch.inf)

    @property
    def fault(self) -> str | None:
        if not self.matcher.is_error():
            return None
        return f"The answer could not follow the schema: {_first_line(self.matcher.get_error())}. Simplify the schema."


def _first_line(message: str) -> str:
    """llguidance goes on to quote the grammar."""
    line = message.strip().splitlines()[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line).rstrip(".")[:300]
