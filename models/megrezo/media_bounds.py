"""From the processor's bounds to a type for each token. Images and audio share their filler, so ids cannot tell."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

TEXT, IMAGE, AUDIO = 0, 1, 3  # as transformers numbers `mm_token_type_ids`


class Modality(NamedTuple):
    name: str
    token_type: int
    offset: int  # from the start in the bounds to the first filler
    keys: tuple[str, ...]  # each has an entry for every piece or clip

    @property
    def encoding(self) -> str:
        return f"{self.name}_encoding"

    @property
    def bounds(self) -> str:
        return f"{self.name}_bounds"


MODALITIES = (
    Modality("image", IMAGE, 0, ("pixel_values", "tgt_sizes")),
    Modality("audio", AUDIO, 1, ("input_audios", "input_audio_lengths")),
)
SIZES = ("tgt_sizes", "input_audio_lengths", "image_bounds", "audio_bounds")  # read number by number


def locate_media(
    encodings: Mapping[str, Any], tokens: Tensor, piece_tokens: int, cached: int = 0
) -> tuple[Tensor, dict[str, dict[str, Any]]]:
    """The token types for `tokens` (batch, length, ...), and the encodings with their entries in reading order.

    Media within the first `cached` columns are left out of both.
    """
    types, unread = torch.full(tokens.shape[:2], TEXT), {}
    for modality in MODALITIES:
        if not (encoding := encodings.get(modality.encoding)):
            continue
        encoding = {key: _on_host(value) if key in SIZES else value for key, value in encoding.items()}
        spans = _spans(modality, encoding, piece_tokens)
        for row, start, end in spans:
            if not (0 <= row < len(types) and start >= 0 and end <= types.shape[1]) or types[row, start:end].any():
                raise ValueError(
                    f"The {modality.bounds} name columns {start} to {end} of row {row}, which overlap other media or "
                    f"lie outside the input of shape {tuple(types.shape)}. Make both with one call of the processor."
                )
            if start < cached < end:
                raise ValueError(f"The cache ends at column {cached}, within {modality.name} tokens. Crop it further.")
            types[row, start:end] = modality.token_type if start >= cached else TEXT
        order = sorted((index for index, span in enumerate(spans) if span[1] >= cached), key=spans.__getitem__)
        if order:
            unread[modality.encoding] = {key: [encoding[key][index] for index in order] for key in modality.keys}
    return types.to(tokens.device), unread


def _on_host(sizes: object) -> object:
    return sizes.cpu() if isinstance(sizes, Tensor) else sizes


def _spans(modality: Modality, encoding: Mapping[str, Any], piece_tokens: int) -> list[tuple[int, int, int]]:
    keys = (*modality.keys, modality.bounds)
    if any(encoding.get(key) is None for key in keys) or torch.as_tensor(encoding[modality.bounds]).shape[1:] != (3,):
        raise ValueError(
            f"{modality.encoding} needs {', '.join(keys)}, with a row in each bound. "
            "Pass the processor's collated output, or put samples through its data_collator."
        )
    spans = [(int(row), int(start) + modality.offset, int(end)) for row, start, end in encoding[modality.bounds]]
    sizes = [end - start for _, start, end in spans]
    if modality.token_type == IMAGE:
        given = [piece_tokens] * len(encoding["pixel_values"])
    else:
        given = [int(tokens) + 2 for _, tokens in encoding["input_audio_lengths"]]
    if sizes != given or len({len(encoding[key]) for key in keys}) > 1:
        raise ValueError(
            f"The {modality.bounds} hold {sizes} tokens, and the {modality.name} encoder gives {given}. Make them with "
            "one call of this model's own processor."
        )
    return spans
