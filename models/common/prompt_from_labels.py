"""What `labels` say of where the prompt ends, and the warnings for a batch that does not say it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ..pruning.settings import PruningSettings
from .image_output import any_of

LABELLED_QUESTION = (
    "The labels cover the question, or an answer starts right after the last image or clip, so method {method!r} "
    "chooses tokens without the question, unlike in generate. Set the prompt's labels to -100, or keep them and also "
    "pass a prompt_mask that is false on the answers."
)
UNMARKED_ANSWERS = (
    "The model trains without labels or prompt_mask, so answers take part in method {method!r}'s choice of tokens, "
    "unlike in generate. Trainer withholds the labels if it has label_smoothing_factor or compute_loss_func. "
    "Pass a prompt_mask that is false on the answers."
)


@dataclass(frozen=True)
class LabelledBatch:
    """The tensors are (batch, length), and on one device.

    Args:
        labelled: The tokens that have a label: once for `labels` and once for `shift_labels`, if given.
        media: The placeholders of each kind of media.
        numbers: Each token's number in its row, from 1. Padding has 0.
        closing_tokens: How many tokens the processor writes after an image's or a clip's last one.
    """

    labelled: Sequence[Tensor]
    media: Mapping[str, Tensor]
    numbers: Tensor
    closing_tokens: int
    settings: PruningSettings
    prompt_mask: Tensor | None  # the caller's own

    def prompt(self) -> Tensor | None:
        """Media belong to the prompt, whatever their labels. Labels that cover a question yield to the other masks."""
        if not self.labelled:
            return self.prompt_mask
        media, covers = any_of(self.media.values()), [self._covers_question(marks) for marks in self.labelled]
        is_known = ~reduce(torch.logical_and, covers) | (self.prompt_mask is not None)
        answers = any_of(marks & ~(own & is_known) for marks, own in zip(self.labelled, covers, strict=True))
        if not self.settings.needs_question:  # choose as in `generate`, where the prompt does not end on the image
            goes_on = self._labels_opening(answers) | (self.closing_tokens > 0)
            answers = answers & ~(goes_on & (self.numbers == self._media_end() + 1))
        return media | ~answers if self.prompt_mask is None else (media | ~answers) & self.prompt_mask

    def media_outside_answers(self) -> dict[str, Tensor]:
        """`media` without the labelled placeholders, except in rows that are labelled from their start."""
        labelled = any_of(self.labelled)
        answers = labelled & ~self._labels_opening(labelled)
        return {kind: marks & ~answers for kind, marks in self.media.items()}

    def warn_if_unlike_generate(self) -> None:
        """Reads the device once, and only if the method could be misled."""
        settings = self.settings
        if self.prompt_mask is not None or not settings.needs_question:
            return
        pruned = [
            marks.any(1, keepdim=True)
            for kind, marks in self.media.items()
            if (settings.for_audio is not None if kind == "audio" else settings.drops_tokens)
        ]
        if pruned and reduce(torch.logical_and, map(self._covers_question, self.labelled), any_of(pruned)).any():
            message = LABELLED_QUESTION if self.labelled else UNMARKED_ANSWERS
            warnings.warn(message.format(method=settings.method), stacklevel=2)

    def _media_end(self) -> Tensor:
        """The number of each row's last placeholder, or 0: (batch, 1)."""
        return (self.numbers * any_of(self.media.values())).amax(1, keepdim=True)

    def _labels_opening(self, labelled: Tensor) -> Tensor:
        """(batch, 1). The second token counts too, since nothing predicts the first and it often has no label."""
        return (labelled & (self.numbers > 0) & (self.numbers <= 2)).any(1, keepdim=True)

    def _covers_question(self, labelled: Tensor) -> Tensor:
        """(batch, 1): whether text is labelled where no answer can stand yet, at the row's start or after its media."""
        end = self._media_end()
        too_early = (self.numbers == 2) | ((end < self.numbers) & (self.numbers <= end + self.closing_tokens + 1))
        return (labelled & too_early & ~any_of(self.media.values())).any(1, keepdim=True) & (end > 0)


def token_numbers(attention_mask: object, like: Tensor) -> Tensor:
    """`LabelledBatch.numbers` for the input `like` (batch, length). The mask may also cover cached tokens."""
    rows, length = like.shape
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2 or attention_mask.shape[1] < length:
        return torch.arange(1, length + 1, device=like.device).expand(rows, -1)
    real = attention_mask.to(like.device, torch.bool)
    return (real.cumsum(1) * real)[:, -length:]
