"""From variants to rows of token ids."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..models.pruning.settings import PruningSettings
from ..processors.control_tokens import require_plain_text, tokenizer_of
from .expansion import Variant
from .image_encoder import ImageEncoder
from .image_operands import Picture
from .lexing import Placeholder
from .model_facts import SpecialIds


@dataclass(frozen=True)
class Row:
    """A variant as the model reads it. Equal rows are run once."""

    ids: tuple[int, ...]
    prompt_length: int  # a thought may follow
    pictures: tuple[Picture, ...] = ()
    settings: PruningSettings | None = None  # of the pictures
    span: tuple[int, int] = (0, 0)  # the pictures and the tokens that frame them lie in ids[start:end]
    extras: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)  # the processor's, per token
    encoded: Any = field(default=None, compare=False)  # the tower's output for the pictures

    def cut_at(self, length: int) -> "Row":
        """The first `length` tokens. The cut must not lie within `span`."""
        head = replace(self, ids=self.ids[:length], prompt_length=min(self.prompt_length, length))
        return head if self.pictures and length > self.span[0] else Row(head.ids, head.prompt_length)

    def followed_by(self, ids: Sequence[int]) -> "Row":
        return replace(self, ids=(*self.ids, *ids))

    def extra(self, name: str) -> list[int]:
        """Zeros stand where the processor gave none."""
        given = self.extras.get(name, ())[: len(self.ids)]
        return [*given, *[0] * (len(self.ids) - len(given))]


def common_length(sequences: Sequence[tuple[int, ...]]) -> int:
    """The length of the prefix that all have."""
    first, last = min(sequences), max(sequences)
    pairs = enumerate(zip(first, last, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(first))


@dataclass(frozen=True)
class RowMaker:
    """Lives for one call. `processor` may be a tokenizer if there are no `operands`."""

    processor: Any
    special: SpecialIds
    chat_mode: bool
    operands: Mapping[str, tuple[Picture, PruningSettings]]
    encoder: ImageEncoder

    def row(self, variant: Variant) -> Row:
        for piece in variant:
            if isinstance(piece, str):
                self._check_text(piece)
        text = self._chat(variant) if self.chat_mode else self._plain(variant)
        if names := [piece.name for piece in variant if isinstance(piece, Placeholder)]:
            return self._with_bos(self._image_row(text, names))
        ids = self._tokenized(text)
        return self._with_bos(Row(ids, len(ids)))

    def _check_text(self, text: str) -> None:
        if re.search(r"[\ud800-\udfff]", text):
            raise ValueError("The prompt has bytes that are not UTF-8 text. Convert it, or remove them.")
        for kind in ("image", "video", "audio"):
            if (mark := getattr(self.processor, f"{kind}_token", None)) and mark in text:
                remedy = "Write <image:NAME> instead." if kind == "image" else "Remove it."
                raise ValueError(f"The prompt contains {mark}, the model's own mark for {kind} input. {remedy}")
        if self.chat_mode:  # otherwise the prompt is all that the model reads, and may spell out a template
            require_plain_text(self.processor, text, "prompt")

    def _tokenized(self, text: str) -> tuple[int, ...]:
        return tuple(tokenizer_of(self.processor)(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _plain(self, variant: Variant) -> str:
        return "".join(piece if isinstance(piece, str) else self.encoder.framed_mark for piece in variant)

    def _chat(self, variant: Variant) -> str:
        if self.processor.chat_template is None:
            raise ValueError("chat_mode needs a chat template, and this model has none. Leave chat mode off.")
        parts = [{"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"} for piece in variant]
        takes_parts = self.processor is not tokenizer_of(self.processor)
        content = (parts or [{"type": "text", "text": ""}]) if takes_parts else self._plain(variant)
        chat = [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def _image_row(self, text: str, names: Sequence[str]) -> Row:
        pictures, settings = zip(*(self.operands[name] for name in names), strict=True)
        if len(set(settings)) > 1:
            raise ValueError(
                f"One variant shows the images {', '.join(names)}, whose pruning settings differ. "
                "A variant's images are pruned together: give them the same settings."
            )
        around = text.split(self.processor.image_token)
        if len(around) != len(names) + 1:
            raise ValueError("The chat template does not place each image once. Use the model's own processor.")
        extras = self.encoder.tokenize(text, pictures)
        ids = tuple(extras.pop("input_ids"))
        start = common_length([ids, self._tokenized(around[0])])
        end = len(ids) - common_length([ids[::-1], self._tokenized(around[-1])[::-1]])
        return Row(ids, len(ids), pictures, settings[0], (max(start - 1, 0), end + 1), extras)

    def _with_bos(self, row: Row) -> Row:
        bos, starts = self.special.bos, [self.special.bos]
        if self.chat_mode:
            starts.append(tokenizer_of(self.processor).bos_token_id)
            bos = bos if self.special.chats_get_bos else None
        if bos is None and not row.ids:
            raise ValueError("A variant is empty, and the model has no BOS token. Give it text, or set bos_token_id.")
        if bos is None or (row.ids and row.ids[0] in starts):
            return row
        return replace(
            row,
            ids=(bos, *row.ids),
            prompt_length=row.prompt_length + 1,
            span=(row.span[0] + 1, row.span[1] + 1) if row.pictures else row.span,
            extras={name: [0, *values] for name, values in row.extras.items()},
        )
