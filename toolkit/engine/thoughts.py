"""Telling a thinking model's thought from its answer, by the tokens `<think>` and `</think>`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from transformers import ProcessorMixin

from leanvlm.processors.control_tokens import THOUGHT_TAGS

LAST_TOKENS = 4  # of a prompt, among which its template opens or closes a thought


class Thought(NamedTuple):
    """The tags' ids, and where the prompt leaves off."""

    start: int
    end: int
    is_open: bool

    @classmethod
    def after(cls, processor: ProcessorMixin, prompt: Sequence[int]) -> Self | None:
        """None if the model does not think, or its template has closed the thought."""
        if not may_think(processor):
            return None
        start, end = map(processor.tokenizer.get_added_vocab().get, THOUGHT_TAGS)
        last = processor.tokenizer.decode(prompt[-LAST_TOKENS:]).rstrip()
        return None if last.endswith(THOUGHT_TAGS[1]) else cls(start, end, last.endswith(THOUGHT_TAGS[0]))

    def answer_start(self, tokens: Sequence[int]) -> int | None:
        """How many of a reply's tokens come before its answer. None while it thinks."""
        if not (self.is_open or self.start in tokens[:1]):
            return 0
        return tokens.index(self.end) + 1 if self.end in tokens else None


def may_think(processor: ProcessorMixin) -> bool:
    """Some tokenizers have the tags for a sister model's sake, so the template must know them too."""
    is_known = any(tag in str(processor.chat_template) for tag in THOUGHT_TAGS)
    return is_known and processor.tokenizer.get_added_vocab().keys() >= {*THOUGHT_TAGS}
