"""Truncating, padding and collating Megrez-O's samples, with the bounds of their media kept in step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature

from ..utils.checks import InputError

BOUNDS = {"image_encoding": "image_bounds", "audio_encoding": "audio_bounds"}
FILLERS = {"input_ids": 0, "attention_mask": False, "position_ids": 0, "prompt_mask": False, "labels": -100}


class ImageBatchFeature(BatchFeature):
    """One sample's pieces of images, without their bounds."""

    max_slice_nums: int | None = None  # as used for slicing, so that the placeholders can match


class AudioBatchFeature(BatchFeature):
    """One sample's clips, without their bounds."""


class MegrezOBatch(dict[str, Any]):
    """A dict with `to`, which also moves the nested image and audio encodings."""

    def to(self, *args: object, **kwargs: object) -> "MegrezOBatch":
        """As `BatchFeature.to`: only floats change their dtype."""
        moved = BatchFeature(dict(self)).to(*args, **kwargs)
        inner = {key: MegrezOBatch(self[key]).to(*args, **kwargs) for key in BOUNDS if self.get(key)}
        return MegrezOBatch({**moved, **inner})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def pad_strips(strips: Sequence[Tensor | np.ndarray], tgt_sizes: Iterable[ArrayLike]) -> tuple[Tensor, Tensor]:
    """`pixel_values` and `patch_attention_mask`, as wide as the largest piece."""
    patches = torch.stack([torch.as_tensor(size) for size in tgt_sizes]).prod(1)
    most = int(patches.max())
    tensors = [torch.as_tensor(strip) for strip in strips]
    padded = [pad(strip, (0, most * strip.shape[1] - strip.shape[2])) for strip in tensors]
    return torch.stack(padded), torch.arange(most) < patches[:, None, None]


def truncated(sample: Mapping[str, Any], max_length: int, number: int) -> MegrezOBatch:
    """The first `max_length` tokens, unless that cuts media or their markers."""
    ends = [int(end) for key, bounds in BOUNDS.items() if sample.get(key) for *_, end in sample[key][bounds]]
    if ends and max(ends) >= max_length:
        raise InputError(
            f"Sample {number} has {len(sample['input_ids'])} tokens, and cutting it to {max_length} would cut an image "
            f"or a clip. Raise max_length to {max(ends) + 1} or more, or lower max_slice_nums."
        )
    return MegrezOBatch({key: value[:max_length] if key in FILLERS else value for key, value in sample.items()})


def collate(samples: Sequence[MegrezOBatch], keys: Sequence[str], pad_id: int, width: int, side: str) -> MegrezOBatch:
    """A batch of `width` columns. `keys` names the per-token fields to pad."""
    batch = MegrezOBatch()
    for key in keys:
        filler = pad_id if key == "input_ids" else FILLERS[key]
        rows = pad_sequence([torch.as_tensor(sample[key]) for sample in samples], True, filler, side)
        spare = width - rows.shape[1]
        rows = rows.long() if key == "labels" else rows
        batch[key] = pad(rows, (spare, 0) if side == "left" else (0, spare), value=filler)
    shifts = [width - len(sample["input_ids"]) if side == "left" else 0 for sample in samples]
    for key, join in (("image_encoding", _joined_images), ("audio_encoding", _joined_clips)):
        present = {row: sample[key] for row, sample in enumerate(samples) if sample.get(key)}
        bounds = [pad(own[BOUNDS[key]] + shifts[row], (1, 0), value=row) for row, own in present.items()]
        batch[key] = MegrezOBatch(join([*present.values()]) | {BOUNDS[key]: torch.cat(bounds)}) if present else None
    return batch


def _joined_images(encodings: list[Mapping[str, Tensor]]) -> dict[str, object]:
    sizes = torch.cat([encoding["tgt_sizes"] for encoding in encodings])
    pixels, mask = pad_strips([strip for encoding in encodings for strip in encoding["pixel_values"]], sizes)
    return {"pixel_values": pixels, "tgt_sizes": sizes, "patch_attention_mask": mask}


def _joined_clips(encodings: list[Mapping[str, Tensor]]) -> dict[str, object]:
    tensors = {key: torch.cat([one[key] for one in encodings]) for key in ("input_audios", "input_audio_lengths")}
    return tensors | {"audio_span_tokens": [int(span) for one in encodings for span in one["audio_span_tokens"]]}
