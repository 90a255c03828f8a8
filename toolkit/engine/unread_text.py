"""Keeping a document model from passing over text that it has not read.

granite-docling is sometimes about as likely to close a large block after a character or two as to go on, or to skip
from the top of a page to its footer. Any rounding can tip that, and the text is then lost with no sign.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

TEXT_BLOCKS = ("text", "paragraph", "code", "list_item", "footnote", "caption", "references")
FOOTER = "<page_footer>"
WITHOUT_BODY = re.compile(r"<doctag>\s*(?:<page_header>(?:(?!</page_header>).)*</page_header>\s*)*", re.DOTALL)
BOX = re.compile(r"<loc_(\d+)><loc_(\d+)><loc_(\d+)><loc_(\d+)>(?:<_[^<>]*_>)?")  # code then names its language
CHARACTER_AREA = 1000  # of a page's 500 x 500. A character of a paper takes under 100
SURE_LEAD = 2.0  # nats


class TextGuard(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    watched: dict[int, str]  # the tags that can pass over text, by id

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        """None if the model does not write DocTags."""
        ids, tags = tokenizer.get_added_vocab(), [FOOTER, *(f"</{name}>" for name in TEXT_BLOCKS)]
        return cls(tokenizer, {ids[tag]: tag for tag in tags if tag in ids}) if "<doctag>" in ids else None

    def guarded(self, answer: Sequence[int], scores: Tensor, best: int) -> Tensor:
        """If `best` would pass over text, it needs a sure lead."""
        if best not in self.watched or not _passes_over(str(self.tokenizer.decode([*answer])), self.watched[best]):
            return scores
        scores = scores.clone()
        scores[best] -= SURE_LEAD
        return scores


def _passes_over(answer: str, tag: str) -> bool:
    """A block's box comes before its text, and tells how much of that to expect."""
    if tag == FOOTER:
        return WITHOUT_BODY.fullmatch(answer) is not None
    _, is_open, block = answer.rpartition(tag.replace("/", ""))
    if not (is_open and (box := BOX.match(block))):
        return False
    left, top, right, bottom = map(int, box.groups())
    return (right - left) * (bottom - top) > CHARACTER_AREA * len(block[box.end() :])


class GuardProcessor(LogitsProcessor):
    """The same for `generate`."""

    def __init__(self, guard: TextGuard, prompt_length: int) -> None:
        self.guard, self.prompt_length = guard, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, answers = scores.clone(), input_ids[:, self.prompt_length :].tolist()
        for row, (answer, best) in enumerate(zip(answers, scores.argmax(1).tolist(), strict=True)):
            scores[row] = self.guard.guarded(answer, scores[row], best)
        return scores
