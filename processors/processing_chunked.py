"""The processor of the chunked-image retrieval model: pages, queries and chunked text."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .call_arguments import positive
from .control_tokens import require_valid_text
from .image_chunks import (
    VISION_TOKENS,
    ChunkedBatch,
    ImageEncodingConfig,
    ImageInputMapper,
    padded_spans,
    vocabulary_id,
)
from .shipped_processor import ShippedProcessor

AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True}


@dataclass(frozen=True)
class PagePrompts:
    """What the mapper needs of a Qwen-VL processor. The stock ones cannot be built without torchvision."""

    image_processor: Any
    tokenizer: Any

    def __call__(self, images: list[Any], size: dict[str, int], **_: Any) -> dict[str, Any]:
        pixels = self.image_processor(images, size=size, return_tensors="pt")
        start, image, end = self.tokenizer.convert_tokens_to_ids([*VISION_TOKENS.values()])
        counts = (pixels["image_grid_thw"].prod(1) // self.image_processor.merge_size**2).tolist()
        tokens = _rows([[start, *[image] * count, end] for count in counts], start)
        return {**tokens, **pixels, "mm_token_type_ids": (tokens["input_ids"] == image).long()}


class ChunkedImageProcessor(ShippedProcessor):
    """Makes the inputs of `ChunkedImageModel`, always as tensors that are padded on the right.

    Args:
        image_processor: A `Qwen2VLImageProcessorPil`.
        chunks: This and the next two are the fields of `ImageEncodingConfig`.
        query_length: The most tokens of a query, its prefix included. A longer one is cut, with a warning.
        document_length: The most tokens of a text document. A longer one is refused.
    """

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        document_prefix: str = "[D] ",
        query_prefix: str = "[Q] ",
        boundary_marker: str = "<|chunk_sep|>",
        chunks: int = ImageEncodingConfig.chunks,
        min_pixels: int = ImageEncodingConfig.min_pixels,
        max_pixels: int = ImageEncodingConfig.max_pixels,
        query_length: int | None = None,
        document_length: int | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer)
        self.document_prefix, self.query_prefix, self.boundary_marker = document_prefix, query_prefix, boundary_marker
        self.chunks, self.min_pixels, self.max_pixels = chunks, min_pixels, max_pixels
        self.query_length, self.document_length = query_length, document_length
        vocabulary_id(self.mapper.tokenizer, query_prefix, "query prefix")  # making the mapper checks the others
        self.encoding()

    @property
    def mapper(self) -> ImageInputMapper:
        prompts = PagePrompts(self.image_processor, self.tokenizer)
        return ImageInputMapper(prompts, self.tokenizer, self.document_prefix, self.boundary_marker)

    @property
    def model_input_names(self) -> list[str]:
        per_token = ["input_ids", "attention_mask", "mm_token_type_ids", "position_ids"]
        return [*per_token, "pixel_values", "image_grid_thw", "chunk_token_spans", "chunk_mask"]

    def encoding(self, **changes: int | None) -> ImageEncodingConfig:
        """The stored settings for images, with those `changes` that are not None."""
        stored = ImageEncodingConfig(self.chunks, self.min_pixels, self.max_pixels)
        return replace(stored, **{name: value for name, value in changes.items() if value is not None})

    def __call__(
        self,
        images: Any = None,
        text: Any = None,
        *,
        chunks: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        return_tensors: Any = "pt",
        padding: Any = True,
    ) -> ChunkedBatch:
        """Pages from `images`, or queries from `text`. Rows are always padded, whatever `padding` says."""
        if (images is None) == (text is None) or return_tensors not in (None, "pt"):
            raise ValueError("Pass either images=, for pages, or text=, for queries; and no return_tensors but 'pt'.")
        if text is not None:
            return self.prepare_queries(text)
        return self.encoding(chunks=chunks, min_pixels=min_pixels, max_pixels=max_pixels).prepare(self.mapper, images)

    def prepare_queries(self, queries: str | Sequence[str]) -> ChunkedBatch:
        """The query prefix and the text. What looks like a special token in it stays text."""
        prefix, rows = vocabulary_id(self.tokenizer, self.query_prefix, "query prefix"), []
        for number, query in enumerate(_listed(queries, "queries")):
            ids = [prefix, *self._ids(query, f"Query {number}")]
            if len(ids) > (most := positive("query_length", self.query_length, len(ids))):
                warnings.warn(f"Query {number} is cut from {len(ids)} tokens to {most}.", stacklevel=2)
            rows.append(ids[:most])
        return ChunkedBatch(_rows(rows, self.mapper.pad_id))

    def prepare_documents(self, documents: Sequence[str | Sequence[str]]) -> ChunkedBatch:
        """For text: the document prefix, then each document's chunks with the marker between them.

        The ids are those of that whole string, as in the published model. There, unlike before a page, the prefix is
        spelled out, and its space goes with the first word.
        """
        mapper, rows, spans = self.mapper, [], []
        for number, document in enumerate(_listed(documents, "documents")):
            ids: list[int] = []
            own = []
            for place, chunk in enumerate(_listed(document, f"chunks of document {number}")):
                words = self._ids(chunk, f"Chunk {place} of document {number}")
                lead, words = ([mapper.marker_id], words) if place else self._opening(chunk, words)
                ids += [*lead, *words]
                own.append((len(ids) - len(words), len(ids)))
            if len(ids) > positive("document_length", self.document_length, len(ids)):
                raise ValueError(f"Document {number} has {len(ids)} tokens, over {self.document_length}. Split it.")
            rows.append(ids)
            spans.append(own)
        return ChunkedBatch(_rows(rows, mapper.pad_id) | padded_spans(spans))

    def _opening(self, chunk: str, words: list[int]) -> tuple[list[int], list[int]]:
        """The prefix's ids and the first chunk's. A token that has a part of both is the chunk's."""
        joined = self.tokenizer(self.document_prefix + chunk, return_offsets_mapping=True, **AS_TEXT)
        ids, start = joined["input_ids"], sum(end <= len(self.document_prefix) for _, end in joined["offset_mapping"])
        if self.tokenizer.unk_token_id in ids[:start]:  # a vocabulary of whole words cannot spell it
            return [self.mapper.prefix_id], words
        return ids[:start], ids[start:]

    def _ids(self, text: Any, name: str) -> list[int]:
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"{name} must be a string that is not empty; got {text!r:.80}.")
        require_valid_text(text, name.lower())
        ids = self.tokenizer.encode(text, **AS_TEXT)
        for mark in (*VISION_TOKENS.values(), self.boundary_marker, self.query_prefix, self.document_prefix):
            if mark in text and self.tokenizer.convert_tokens_to_ids(mark) in ids:  # only special tokens are split
                raise ValueError(f"{name} contains {mark!r}, which the model would take for its own mark. Remove it.")
        return ids


def _listed(texts: Any, name: str) -> list[Any]:
    if not (listed := [*texts] if isinstance(texts, list | tuple) else [texts]):
        raise ValueError(f"The list of {name} is empty. Give at least one.")
    return listed


def _rows(rows: list[list[int]], pad_id: int) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, True, pad_id),
        "attention_mask": pad_sequence([*map(torch.ones_like, ids)], True),
    }
