"""The processor of the chunked-image retrieval model: pages, queries and chunked text."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase, Qwen2VLImageProcessorPil

from ..utils.checks import InputError, positive, require_valid_text
from .call_arguments import Images, Item, as_list
from .image_chunks import (
    VISION_TOKENS,
    ChunkedBatch,
    ImageEncodingConfig,
    ImageInputMapper,
    PagePrompts,
    padded_ids,
    padded_spans,
    vocabulary_id,
)
from .shipped_processor import ShippedProcessor

AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True}


class ChunkedImageProcessor(ShippedProcessor):
    """Makes the inputs of `ChunkedImageModel`, always as tensors that are padded on the right.

    Args:
        chunks: This and the next two are the fields of `ImageEncodingConfig`.
        query_length: The most tokens of a query, its prefix included. A longer one is cut, with a warning.
        document_length: The most tokens of a text document. A longer one is refused.
    """

    def __init__(
        self,
        image_processor: Qwen2VLImageProcessorPil,
        tokenizer: PreTrainedTokenizerBase,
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
        images: Images = None,
        text: str | Sequence[str] | None = None,
        *,
        chunks: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        return_tensors: str | None = "pt",
        padding: bool | str = True,
    ) -> ChunkedBatch:
        """Pages from `images`, or queries from `text`. Rows are always padded, whatever `padding` says."""
        if (images is None) == (text is None) or return_tensors not in (None, "pt"):
            raise InputError("Pass either images=, for pages, or text=, for queries; and no return_tensors but 'pt'.")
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
        return ChunkedBatch(padded_ids(rows, self.mapper.pad_id))

    def prepare_documents(self, documents: Sequence[str | Sequence[str]]) -> ChunkedBatch:
        """For text: the document prefix, then each document's chunks with the marker between them.

        As in the published model, the prefix is tokenized as text here, and its space joins the first word.
        """
        mapper, rows, spans = self.mapper, [], []
        for number, document in enumerate(_listed(documents, "documents")):
            ids: list[int] = []
            own = []
            for index, chunk in enumerate(_listed(document, f"chunks of document {number}")):
                words = self._ids(chunk, f"Chunk {index} of document {number}")
                lead, words = ([mapper.marker_id], words) if index else self._split_prefix(chunk, words)
                ids += [*lead, *words]
                own.append((len(ids) - len(words), len(ids)))
            if len(ids) > positive("document_length", self.document_length, len(ids)):
                raise InputError(f"Document {number} has {len(ids)} tokens, over {self.document_length}. Split it.")
            rows.append(ids)
            spans.append(own)
        return ChunkedBatch(padded_ids(rows, mapper.pad_id) | padded_spans(spans))

    def _split_prefix(self, chunk: str, words: list[int]) -> tuple[list[int], list[int]]:
        """The ids of the prefix and of the first chunk. A token that spans both belongs to the chunk."""
        joined = self.tokenizer(self.document_prefix + chunk, return_offsets_mapping=True, **AS_TEXT)
        ids, start = joined["input_ids"], sum(end <= len(self.document_prefix) for _, end in joined["offset_mapping"])
        if self.tokenizer.unk_token_id in ids[:start]:  # a vocabulary of whole words cannot spell it
            return [self.mapper.prefix_id], words
        return ids[:start], ids[start:]

    def _ids(self, text: object, name: str) -> list[int]:
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{name} must be a string that is not empty; got {text!r:.80}.")
        require_valid_text(text, name.lower())
        ids = self.tokenizer.encode(text, **AS_TEXT)
        for marker in (*VISION_TOKENS.values(), self.boundary_marker, self.query_prefix, self.document_prefix):
            if marker in text and self.tokenizer.convert_tokens_to_ids(marker) in ids:  # only special tokens are split
                raise InputError(f"{name} contains {marker!r}, which the model would take for its own mark. Remove it.")
        return ids


def _listed(texts: Sequence[Item], name: str) -> list[Item]:
    """A string counts as a list of one."""
    if not (listed := as_list(texts)):
        raise InputError(f"The list of {name} is empty. Give at least one.")
    return listed
