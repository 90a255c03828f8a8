"""Cutting a page's visual tokens into bands of whole rows, with a separator between bands."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin, Qwen2VLImageProcessorPil

from ..utils.checks import InputError, positive
from .call_arguments import Images, image_list, read_each
from .media.image_reading import ImageSource, read_image

PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
VISION_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
}
MOST_ASPECT = 200  # as in Qwen's image processor


class ChunkedBatch(transformers.BatchEncoding):
    def to(self, *args: object, **kwargs: object) -> Self:
        """As `BatchFeature.to`, but positions stay float32: half precision would round 128.5 to 128."""
        moved = BatchFeature({key: value for key, value in self.items() if key != "position_ids"}).to(*args, **kwargs)
        self.data = {key: moved[key] if key in moved else self[key].to(moved["input_ids"].device) for key in self}
        return self


def vocabulary_id(tokenizer: PreTrainedTokenizerBase, token: str, role: str) -> int:
    index = tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else None
    if not isinstance(index, int) or tokenizer.convert_ids_to_tokens(index) != token:
        raise InputError(f"The {role} {token!r} is not in the vocabulary. Use the model's own, spaces included.")
    return index


@dataclass(frozen=True)
class PagePrompts:
    """What the mapper needs of a Qwen-VL processor. The stock ones cannot be built without torchvision."""

    image_processor: Qwen2VLImageProcessorPil
    tokenizer: PreTrainedTokenizerBase

    def __call__(self, images: list[Image], size: dict[str, int], **_: object) -> dict[str, Tensor]:
        pixels = self.image_processor(images, size=size, return_tensors="pt")
        start, image, end = (vocabulary_id(self.tokenizer, token, "vision token") for token in VISION_TOKENS.values())
        counts = (pixels["image_grid_thw"].prod(1) // self.image_processor.merge_size**2).tolist()
        tokens = padded_ids([[start, *[image] * count, end] for count in counts], start)
        return {**tokens, **pixels, "mm_token_type_ids": (tokens["input_ids"] == image).long()}


@dataclass(frozen=True)
class ImageInputMapper:
    """The Qwen-VL processor, tokenizer and special tokens with which a page is tokenized."""

    _processor: ProcessorMixin | PagePrompts
    tokenizer: PreTrainedTokenizerBase
    document_prefix: str
    boundary_marker: str

    def __post_init__(self) -> None:
        vision = [vocabulary_id(self.tokenizer, token, "vision token") for token in self.vision_tokens]
        if self.boundary_marker in self.vision_tokens or {self.prefix_id, self.marker_id} & {*vision}:
            raise InputError(
                f"The prefix {self.document_prefix!r} and the marker {self.boundary_marker!r} must not be among the "
                f"image's own tokens {self.vision_tokens}."
            )

    @property
    def vision_tokens(self) -> list[str]:
        return [getattr(self._processor, name, usual) for name, usual in VISION_TOKENS.items()]

    @property
    def prefix_id(self) -> int:
        return vocabulary_id(self.tokenizer, self.document_prefix, "document prefix")

    @property
    def marker_id(self) -> int:
        ids = self.tokenizer.encode(self.boundary_marker, add_special_tokens=False, split_special_tokens=True)
        if len(ids) != 1 or ids[0] == self.tokenizer.unk_token_id:
            raise InputError(
                f"The boundary marker {self.boundary_marker!r} must be one known token that is not special; it gives "
                f"the ids {ids}. Add it with tokenizer.add_tokens."
            )
        return ids[0]

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pad_token_id or 0


@dataclass(frozen=True)
class ImageEncodingConfig:
    """An image is scaled to an area within `min_pixels` and `max_pixels`, and cut into at most `chunks` bands."""

    chunks: int = 8
    min_pixels: int = 16384
    max_pixels: int = 1800000

    def __post_init__(self) -> None:
        for name in ("chunks", "min_pixels", "max_pixels"):
            positive(name, getattr(self, name) or 0, 1)
        if self.min_pixels > self.max_pixels:
            raise InputError(f"min_pixels ({self.min_pixels}) must not exceed max_pixels ({self.max_pixels}).")

    def band_rows(self, rows: int) -> list[int]:
        """How many rows of tokens each band has. The first bands take what does not divide."""
        count = min(self.chunks, rows)
        return [rows // count + (band < rows % count) for band in range(count)]

    def chunk_indices(self, indices: Tensor, grid: Tensor | Sequence[int], merge_size: int) -> list[Tensor]:
        """`indices`, one for each token of an image, cut into bands. `grid` is (1, height, width) in patches."""
        frames, height, width = map(int, grid)
        if frames != 1 or min(height, width) < 1 or height % merge_size or width % merge_size:
            raise InputError(f"A page is one frame whose sides divide by {merge_size}; got {(frames, height, width)}.")
        rows, columns = height // merge_size, width // merge_size
        if tuple(indices.shape) != (rows * columns,):
            raise InputError(f"The grid has {rows * columns} tokens, and the indices the shape {tuple(indices.shape)}.")
        return [*indices.split([count * columns for count in self.band_rows(rows)])]

    def boundary_positions(self, native: Tensor, start: int, visual: Tensor) -> Tensor:
        """M-RoPE positions (3, 1) of a separator before token `start`: the mean of its two neighbours'."""
        if not 0 < start < len(visual) or not (visual[start - 1] and visual[start]):
            raise InputError(f"A separator goes between two image tokens, and those before and at {start} are not.")
        before, after = native[:, start - 1].float(), native[:, start].float()
        if (after - before)[:2].tolist() != [0, 1]:
            raise InputError(
                f"A separator goes between adjacent rows of one frame; the tokens before and at {start} have the "
                f"positions {before.tolist()} and {after.tolist()}."
            )
        return ((before + after) / 2)[:, None]

    def prepare(self, mapper: ImageInputMapper, images: Images) -> ChunkedBatch:
        """The model's inputs, with a row for each image."""
        batch, merge = self.prepare_native_batch(mapper, images), mapper._processor.image_processor.merge_size
        positions = [_positions(*grid) for grid in (batch["image_grid_thw"][:, 1:] // merge).tolist()]
        batch["position_ids"] = pad_sequence(positions, True).permute(2, 0, 1)
        return self.insert_native_separators(batch, mapper)

    def prepare_native_batch(self, mapper: ImageInputMapper, images: Images) -> ChunkedBatch:
        """The stock processor's inputs plus the prefix and band spans, without separators or position ids."""
        if not (pages := read_each(image_list(images), _read_page, "Image")):
            raise InputError("The list of images is empty. Give at least one.")
        native = mapper._processor(
            text=["".join(mapper.vision_tokens)] * len(pages),
            images=pages,
            size={"shortest_edge": self.min_pixels, "longest_edge": self.max_pixels},
            add_special_tokens=False,
            padding=True,
            return_mm_token_type_ids=True,
            return_tensors="pt",
        )
        if "mm_token_type_ids" not in native:
            raise InputError("The mapper's processor must return mm_token_type_ids, as Qwen-VL's do.")
        batch, real = ChunkedBatch(), native["attention_mask"].bool()
        for key in (key for key in PER_TOKEN if key in native):
            prefix = torch.tensor([_inserted_value(key, mapper.prefix_id)])
            rows = [torch.cat([prefix, row[own]]) for row, own in zip(torch.as_tensor(native[key]), real, strict=True)]
            batch[key] = _padded(key, rows, mapper)
        merge, spans = mapper._processor.image_processor.merge_size, []
        for types, grid in zip(batch["mm_token_type_ids"], native["image_grid_thw"], strict=True):
            bands = self.chunk_indices((types == 1).nonzero()[:, 0], grid, merge)
            spans.append([(int(band[0]), int(band[-1]) + 1) for band in bands])
        batch.update({key: native[key] for key in ("pixel_values", "image_grid_thw")} | padded_spans(spans))
        return batch

    def insert_native_separators(self, batch: ChunkedBatch, mapper: ImageInputMapper) -> ChunkedBatch:
        """Insert separators in place into a native batch with `position_ids`. Other tokens keep their positions."""
        if "position_ids" not in batch:
            raise InputError("The native batch needs position_ids, (3, batch, length), before separators can go in.")
        marker, spans, positions = mapper.marker_id, [], []
        rows: dict[str, list[Tensor]] = {key: [] for key in PER_TOKEN if key in batch}
        for index, length in enumerate(batch["attention_mask"].sum(1).tolist()):
            bands = batch["chunk_token_spans"][index, batch["chunk_mask"][index]].tolist()
            cuts, native = [start for start, _ in bands[1:]], batch["position_ids"][:, index, :length].float()
            for key, own in rows.items():
                separators = [torch.tensor([_inserted_value(key, marker)])] * len(cuts)
                own.append(_inserted(batch[key][index, :length], cuts, separators))
            visual = batch["mm_token_type_ids"][index, :length] == 1
            boundaries = [self.boundary_positions(native, cut, visual).T for cut in cuts]
            positions.append(_inserted(native.T, cuts, boundaries))
            spans.append([(start + before, end + before) for before, (start, end) in enumerate(bands)])
        batch.update({key: _padded(key, own, mapper) for key, own in rows.items()} | padded_spans(spans))
        batch["position_ids"] = pad_sequence(positions, True).permute(2, 0, 1).contiguous()
        return batch

    def band_boxes(self, size: tuple[int, int], rows: int) -> list[tuple[int, int, int, int]]:
        """Left, top, right and bottom of each band, in the pixels of an image of `size` that has `rows` of tokens."""
        width, height = size
        edges = [round(height * edge / rows) for edge in accumulate(self.band_rows(rows), initial=0)]
        return [(0, min(top, height - 1), width, max(end, min(top + 1, height))) for top, end in pairwise(edges)]


def padded_spans(spans: list[list[tuple[int, int]]]) -> dict[str, Tensor]:
    padded = pad_sequence([torch.tensor(own) for own in spans], True)
    return {"chunk_token_spans": padded, "chunk_mask": padded[..., 1] > 0}


def padded_ids(rows: list[list[int]], pad_id: int) -> dict[str, Tensor]:
    ids = [torch.tensor(row) for row in rows]
    mask = pad_sequence([*map(torch.ones_like, ids)], True)
    return {"input_ids": pad_sequence(ids, True, pad_id), "attention_mask": mask}


def _read_page(source: ImageSource) -> Image:
    page = read_image(source)
    if max(page.size) > MOST_ASPECT * min(page.size):
        raise InputError(f"Its size is {page.size}, an aspect ratio over {MOST_ASPECT}. Crop or pad it.")
    return page


def _positions(rows: int, columns: int) -> Tensor:
    """(length, 3), for the prefix, the vision start, the image's tokens and the vision end."""
    cells = 2 + torch.cartesian_prod(torch.zeros(1), torch.arange(rows).float(), torch.arange(columns).float())
    first, second, last = torch.tensor([0.0, 1.0, 2.0 + max(rows, columns)]).view(3, 1, 1).expand(-1, -1, 3)
    return torch.cat([first, second, cells, last])


def _inserted_value(key: str, token: int) -> int:
    return {"input_ids": token, "attention_mask": 1}.get(key, 0)


def _padded(key: str, rows: list[Tensor], mapper: ImageInputMapper) -> Tensor:
    return pad_sequence(rows, True, mapper.pad_id if key == "input_ids" else 0).long()


def _inserted(values: Tensor, cuts: list[int], new: list[Tensor]) -> Tensor:
    first, *others = values.tensor_split(cuts)
    return torch.cat([first, *(part for pair in zip(new, others, strict=True) for part in pair)])
