"""Keeping a document model from closing a block before it has read it.

In DocTags, a block's box comes before its text. granite-docling is sometimes nearly as likely to close a large block
after a character or two as to go on. Any rounding can tip that, and the block's text is then lost with no sign.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

TEXT_BLOCKS = ("text", "paragraph", "code", "list_item", "footnote", "caption", "references")
BOX = re.compile(r"<loc_(\d+)><loc_(\d+)><loc_(\d+)><loc_(\d+)>(?:<_[^<>]*_>)?")  # code then names its language
CHARACTER_AREA = 1000  # of a page's 500 x 500. A character of a paper takes under 100, and one of this size is 60 pt
SURE_LEAD = 2.0  # nats


class TextBlocks(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    openings: dict[int, int]  # the id of each closing tag's opening one

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        """None if the model does not write DocTags."""
        ids = tokenizer.get_added_vocab()
        names = [name for name in TEXT_BLOCKS if ids.keys() >= {"<doctag>", f"<{name}>", f"</{name}>"}]
        return cls(tokenizer, {ids[f"</{name}>"]: ids[f"<{name}>"] for name in names}) if names else None

    def guarded(self, answer: Sequence[int], scores: Tensor, best: int) -> Tensor:
        """If `best` would close a block that has too little text for its box, it needs a sure lead."""
        if best not in self.openings or not self._is_unfilled(answer, self.openings[best]):
            return scores
        scores = scores.clone()
        scores[best] -= SURE_LEAD
        return scores

    def _is_unfilled(self, answer: Sequence[int], opening: int) -> bool:
        start = max((index + 1 for index, token in enumerate(answer) if token == opening), default=None)
        text = "" if start is None else str(self.tokenizer.decode([*answer[start:]]))
        if not (box := BOX.match(text)):
            return False
        left, top, right, bottom = map(int, box.groups())
        return (right - left) * (bottom - top) > CHARACTER_AREA * len(text[box.end() :])


class BlockGuard(LogitsProcessor):
    """The same for `generate`."""

    def __init__(self, blocks: TextBlocks, prompt_length: int) -> None:
        self.blocks, self.prompt_length = blocks, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores, answers = scores.clone(), input_ids[:, self.prompt_length :].tolist()
        for row, (answer, best) in enumerate(zip(answers, scores.argmax(1).tolist(), strict=True)):
            scores[row] = self.blocks.guarded(answer, scores[row], best)
        return scores
