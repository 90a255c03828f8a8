"""The marker tokens around Megrez-O's media. Their spellings are not published, so they are configurable."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from ..utils.checks import InputError

SPELLINGS = {  # tried in this order where nothing else names a marker
    "im_start": ("<image>", "<|image_start|>"),
    "im_end": ("</image>", "<|image_end|>"),
    "slice_start": ("<slice>", "<|slice_start|>"),
    "slice_end": ("</slice>", "<|slice_end|>"),
    "audio_start": ("<audio>", "<|audio_start|>"),
    "audio_end": ("</audio>", "<|audio_end|>"),
    "unk": ("<|unk|>",),
}


def find_markers(
    tokenizer: PreTrainedTokenizerBase, image_processor: BaseImageProcessor, given: Mapping[str, str] | None
) -> dict[str, str]:
    """Each marker's spelling: from `given`, the tokenizer's attributes, the image processor, or else `SPELLINGS`."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not given.keys() <= SPELLINGS.keys():
        raise InputError(f"markers must be a dict with some of the keys {', '.join(SPELLINGS)}; got {given!r}.")
    vocabulary, markers = tokenizer.get_vocab(), {}
    for name, usual in SPELLINGS.items():
        own_id = getattr(tokenizer, "unk_token_id" if name == "unk" else f"{name}_id", None)
        own = None if own_id is None else tokenizer.convert_ids_to_tokens(own_id)
        tried = [given[name]] if name in given else [own, getattr(image_processor, name, None), *usual]
        tried = [*dict.fromkeys(spelling for spelling in tried if isinstance(spelling, str))]
        if not (found := [spelling for spelling in tried if spelling in vocabulary]):
            raise InputError(
                f"The tokenizer has no token for the marker {name}; tried {tried}. Name one of its special tokens, as "
                f"""markers={{"{name}": "..."}} or for convert as --markers. It has {[*tokenizer.get_added_vocab()]}."""
            )
        markers[name] = found[0]
    if len(set(markers.values())) < len(markers):
        raise InputError(f"Each marker needs a token of its own; got {markers}.")
    return markers


def find_pairs(input_ids: Tensor | Sequence[int], start_ids: list[int], end_ids: list[int], kind: str) -> Tensor:
    """The columns of each start marker and of its end marker, (pairs, 2)."""
    ids = torch.as_tensor(input_ids)
    if ids.ndim != 1:
        raise InputError(f"Bounds are found in one sample's ids, of shape (length,); got {tuple(ids.shape)}.")
    starts, ends = (torch.isin(ids, ids.new_tensor(markers)).nonzero()[:, 0] for markers in (start_ids, end_ids))
    if len(starts) != len(ends) or (torch.stack([starts, ends], 1).flatten().diff() <= 0).any():
        raise InputError(
            f"The ids have {len(starts)} {kind} start markers and {len(ends)} end markers, which do not pair up. "
            "Do not truncate through media, and do not type markers."
        )
    return torch.stack([starts, ends], 1)
