"""From the processor's bounds to a type for each token. Images and audio share their filler, so ids cannot tell."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ...utils.checks import InputError
from ..vision.vision_encoder import MediaInput

TEXT, IMAGE, AUDIO = 0, 1, 3  # as transformers numbers `mm_token_type_ids`


Encoding = Mapping[str, Any]  # the processor's `image_encoding` or `audio_encoding`


class Modality(NamedTuple):
    token_type: int
    offset: int  # from the start in the bounds to the first filler
    keys: tuple[str, str]  # of the values and the sizes, which have an entry for every slice or clip


MODALITIES = {
    "image": Modality(IMAGE, 0, ("pixel_values", "tgt_sizes")),
    "audio": Modality(AUDIO, 1, ("input_audios", "input_audio_lengths")),
}


def masks_of(types: Tensor) -> dict[str, Tensor]:
    return {kind: types == modality.token_type for kind, modality in MODALITIES.items()}


def locate_media(
    encodings: Mapping[str, Encoding | None], tokens: Tensor, config: PreTrainedConfig, cached: int = 0
) -> tuple[Tensor, dict[str, MediaInput]]:
    """The token types for `tokens` (batch, length, ...), and the slices and clips, concatenated in reading order.

    Media within the first `cached` columns are left out of both.
    """
    types, unread = torch.full(tokens.shape[:2], TEXT), {}
    for kind, modality in MODALITIES.items():
        if not (encoding := encodings.get(kind)):
            continue
        spans, sizes = _spans(kind, encoding, config.query_num)
        for row, start, end in spans:
            if not (0 <= row < len(types) and start >= 0 and end <= types.shape[1]) or types[row, start:end].any():
                raise InputError(
                    f"The {kind}_bounds name columns {start} to {end} of row {row}, which overlap other media or "
                    f"lie outside the input of shape {tuple(types.shape)}. Make both with one call of the processor."
                )
            if start < cached < end:
                raise InputError(f"The cache ends at column {cached}, within {kind} tokens. Crop it further.")
            types[row, start:end] = modality.token_type if start >= cached else TEXT
        if order := sorted((index for index, span in enumerate(spans) if span[1] >= cached), key=spans.__getitem__):
            widths = sizes.prod(1) * config.vision_config.patch_size if kind == "image" else 2 * sizes[:, 0]
            parts = [encoding[modality.keys[0]][index][..., : widths[index]] for index in order]
            options = {"sizes": sizes[order], "widths": torch.tensor([part.shape[-1] for part in parts])}
            unread[kind] = MediaInput(kind, torch.cat(parts, -1), options)
    return types.to(tokens.device), unread


def _spans(kind: str, encoding: Encoding, slice_tokens: int) -> tuple[list[tuple[int, int, int]], Tensor]:
    """The row, start and end of each slice or clip; and their sizes, on the host."""
    modality = MODALITIES[kind]
    keys = (*modality.keys, f"{kind}_bounds")
    if any(encoding.get(key) is None for key in keys) or torch.as_tensor(encoding[keys[2]]).shape[1:] != (3,):
        raise InputError(
            f"{kind}_encoding needs {', '.join(keys)}, with a row in each bound. "
            "Pass the processor's collated output, or put samples through its data_collator."
        )
    sizes, bounds = (_on_host(encoding[key]) for key in keys[1:])
    spans = [(row, start + modality.offset, end) for row, start, end in bounds]
    lengths = [end - start for _, start, end in spans]
    given = [slice_tokens] * len(encoding[keys[0]]) if kind == "image" else [tokens + 2 for _, tokens in sizes]
    if lengths != given or len({len(encoding[key]) for key in keys}) > 1:
        raise InputError(
            f"The {kind}_bounds hold {lengths} tokens, and the {kind} encoder gives {given}. Make them with "
            "one call of this model's own processor."
        )
    return spans, torch.tensor(sizes)


def _on_host(rows: Tensor | Iterable[Iterable[int]]) -> list[list[int]]:
    return [[*map(int, row)] for row in (rows.tolist() if isinstance(rows, Tensor) else rows)]
