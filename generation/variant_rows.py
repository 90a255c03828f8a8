"""From variants to token ids, and the prefixes that several variants can prefill once."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ..models.pruning.budget import BEFORE_LAYERS
from ..models.pruning.settings import PruningSettings
from ..models.vision.image_output import LeanImageOutput
from ..processors.control_tokens import TextProcessor, require_plain_text, tokenizer_of
from ..processors.conversations import TemplateInput
from ..utils.checks import InputError
from .expansion import Variant
from .image_operands import ImageEncoder, Picture
from .lexing import Placeholder
from .model_facts import SpecialIds

LEAST_SAVING = 8  # tokens; fewer do not pay for another prefill pass


@dataclass(frozen=True)
class TokenizedVariant:
    """A variant's token ids and images. Equal rows are run once."""

    ids: tuple[int, ...]
    prompt_length: int  # generated reasoning may follow
    pictures: tuple[Picture, ...] = ()
    settings: PruningSettings | None = None  # of the pictures
    span: tuple[int, int] = (0, 0)  # the pictures and the tokens that frame them lie in ids[start:end]
    extras: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)  # the processor's, per token
    encoded: LeanImageOutput | None = field(default=None, compare=False)  # the vision encoder's output

    def cut_at(self, length: int) -> "TokenizedVariant":
        """The first `length` tokens. The cut must not lie within `span`."""
        head = replace(self, ids=self.ids[:length], prompt_length=min(self.prompt_length, length))
        return head if self.pictures and length > self.span[0] else TokenizedVariant(head.ids, head.prompt_length)

    def followed_by(self, ids: Sequence[int]) -> Self:
        return replace(self, ids=(*self.ids, *ids))

    def extra(self, name: str) -> list[int]:
        """A per-token input from the processor, zero-padded to the row's length."""
        given = self.extras.get(name, ())[: len(self.ids)]
        return [*given, *[0] * (len(self.ids) - len(given))]


def common_length(sequences: Sequence[tuple[int, ...]]) -> int:
    """The length of the prefix that all have."""
    first, last = min(sequences), max(sequences)
    pairs = enumerate(zip(first, last, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(first))


@dataclass(frozen=True)
class VariantTokenizer:
    """Tokenizes the variants of one call. `processor` may be a tokenizer if there are no `operands`."""

    processor: TextProcessor
    special: SpecialIds
    chat_mode: bool
    operands: Mapping[str, tuple[Picture, PruningSettings]]
    encoder: ImageEncoder

    def row(self, variant: Variant) -> TokenizedVariant:
        for piece in variant:
            if isinstance(piece, str):
                self._check_text(piece)
        text = self._chat(variant) if self.chat_mode else self._plain(variant)
        if names := [piece.name for piece in variant if isinstance(piece, Placeholder)]:
            return self._with_bos(self._image_row(text, names))
        ids = self._tokenized(text)
        return self._with_bos(TokenizedVariant(ids, len(ids)))

    def _check_text(self, text: str) -> None:
        if re.search(r"[\ud800-\udfff]", text):
            raise InputError("The prompt has bytes that are not UTF-8 text. Convert it, or remove them.")
        for kind in ("image", "video", "audio"):
            if (token := getattr(self.processor, f"{kind}_token", None)) and token in text:
                remedy = "Write <image:NAME> instead." if kind == "image" else "Remove it."
                raise InputError(f"The prompt contains {token}, the model's own mark for {kind} input. {remedy}")
        if self.chat_mode:  # a raw prompt may spell out a chat template, special tokens included
            require_plain_text(self.processor, text, "prompt")

    def _tokenized(self, text: str) -> tuple[int, ...]:
        return tuple(tokenizer_of(self.processor)(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _plain(self, variant: Variant) -> str:
        return "".join(piece if isinstance(piece, str) else self.encoder.framed_mark for piece in variant)

    def _chat(self, variant: Variant) -> str:
        if self.processor.chat_template is None:
            raise InputError("chat_mode needs a chat template, and this model has none. Leave chat mode off.")
        parts = [{"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"} for piece in variant]
        takes_parts = self.processor is not tokenizer_of(self.processor)
        content = (parts or [{"type": "text", "text": ""}]) if takes_parts else self._plain(variant)
        chat: TemplateInput = [{"role": "user", "content": content}]
        return str(self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))

    def _image_row(self, text: str, names: Sequence[str]) -> TokenizedVariant:
        pictures, settings = zip(*(self.operands[name] for name in names), strict=True)
        if len(set(settings)) > 1:
            raise InputError(
                f"One variant shows the images {', '.join(names)}, whose pruning settings differ. "
                "A variant's images are pruned together: give them the same settings."
            )
        around = text.split(getattr(self.processor, "image_token", None))
        if len(around) != len(names) + 1:
            raise InputError("The chat template does not place each image once. Use the model's own processor.")
        extras = self.encoder.tokenize(text, pictures)
        ids = tuple(extras.pop("input_ids"))
        start = common_length([ids, self._tokenized(around[0])])
        end = len(ids) - common_length([ids[::-1], self._tokenized(around[-1])[::-1]])
        return TokenizedVariant(ids, len(ids), pictures, settings[0], (max(start - 1, 0), end + 1), extras)

    def _with_bos(self, row: TokenizedVariant) -> TokenizedVariant:
        bos, starts = self.special.bos, [self.special.bos]
        if self.chat_mode:
            starts.append(tokenizer_of(self.processor).bos_token_id)
            bos = bos if self.special.chats_get_bos else None
        if bos is None and not row.ids:
            raise InputError("A variant is empty, and the model has no BOS token. Give it text, or set bos_token_id.")
        if bos is None or (row.ids and row.ids[0] in starts):
            return row
        span = (row.span[0] + 1, row.span[1] + 1) if row.pictures else row.span
        extras = {name: [0, *values] for name, values in row.extras.items()}
        return replace(row, ids=(bos, *row.ids), prompt_length=row.prompt_length + 1, span=span, extras=extras)


def shared_length(rows: Sequence[TokenizedVariant], through_images: bool = False) -> int:
    """The prefix length that all rows can share. It leaves each row a token, and never splits a row's images."""
    length = min(common_length([row.ids for row in rows]), min(len(row.ids) for row in rows) - 1)
    same_images = through_images and len({row.pictures for row in rows}) == 1
    if same_images and all(row.span[1] <= min(length, row.prompt_length) for row in rows):
        return length
    return min([length, *(row.span[0] for row in rows if row.pictures)])


def is_worth_sharing(length: int, rows: int) -> bool:
    return length * (rows - 1) >= LEAST_SAVING


def plan_passes(rows: Sequence[TokenizedVariant], depth: int) -> list[list[int]]:
    """Each prefill pass's end in each row: the common prefix, the prefix of rows with the same images, the rest.

    Every pass has at least one token of every row.
    """
    through_images = not any(_is_query_aware(row, depth) for row in rows)
    trunk, ends = shared_length(rows, through_images), [len(row.ids) for row in rows]
    alike = defaultdict(list)
    for row in rows:
        alike[row.pictures].append(row)
    branches = {pictures: shared_length(own, through_images) for pictures, own in alike.items()}
    saves = any(is_worth_sharing(branches[pictures] - trunk, len(own)) for pictures, own in alike.items())
    passes = [ends]
    if saves and min(branches.values()) > 0:
        passes.insert(0, [branches[row.pictures] for row in rows])
        trunk = shared_length([row.cut_at(branches[row.pictures]) for row in rows])
    return [[trunk] * len(rows), *passes] if is_worth_sharing(trunk, len(rows)) else passes


def _is_query_aware(row: TokenizedVariant, depth: int) -> bool:
    """Whether text after a row's images guides their pruning. Pruning before the first layer sees only the images."""
    if row.settings is None or not row.settings.drops_tokens:
        return False
    return {step.layer for step in row.settings.plan(row.span[1] - row.span[0], depth)} != {BEFORE_LAYERS}
