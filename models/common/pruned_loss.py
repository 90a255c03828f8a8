"""Training: what `labels` say of where the prompt ends, and the loss over the positions that pruning left."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_utils import slice_logits_to_keep

from ...utils.checks import InputError
from ..pruning.settings import ResolvedPruning
from ..vision.image_output import any_of

IGNORED_LABEL = -100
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


class Targets(NamedTuple):
    """The keywords of `forward` that transformers' loss reads. Labels go with the input's columns, or the logits'."""

    labels: Tensor | None = None
    shift_labels: Tensor | None = None
    num_items_in_batch: Tensor | int | None = None
    ignore_index: int = IGNORED_LABEL

    @property
    def are_given(self) -> bool:
        return self.labels is not None or self.shift_labels is not None

    def labelled_tokens(self, like: Tensor, logits_to_keep: int | Tensor) -> list[Tensor]:
        """For each of `labels` and `shift_labels` that is given, the labelled tokens of the input `like`."""
        masks = [] if self.labels is None else [self._in_columns(self.labels, like, logits_to_keep)]
        if self.shift_labels is not None:
            masks.append(pad(self._in_columns(self.shift_labels, like, logits_to_keep)[:, :-1], (1, 0)))
        return masks

    def _in_columns(self, labels: Tensor, like: Tensor, logits_to_keep: int | Tensor) -> Tensor:
        mask = (labels != self.ignore_index).to(like.device)
        if mask.numel() == like.numel():
            return mask.reshape(like.shape)
        columns = at_logits(torch.arange(like.shape[1], device=like.device).expand_as(like), logits_to_keep)
        if mask.shape != columns.shape:
            raise InputError(
                f"Labels must have the input's shape {tuple(like.shape)}; got {tuple(labels.shape)}. "
                "Make them from the processor's input_ids, in which each image has all its tokens."
            )
        return torch.zeros_like(like).scatter(1, columns, mask)

    def loss(self, loss_function: Callable[..., Tensor], logits: Tensor, kept: Tensor | None) -> Tensor | None:
        """`kept` marks the logits' positions that have an output. The others leave both the sum and the divisor."""
        if self.labels is None:
            return None
        ignored, targets, count = self.ignore_index, self.shift_labels, self.num_items_in_batch
        if targets is None:
            targets = pad(self.labels[:, 1:], (0, 1), value=ignored)
        if targets.numel() != logits.shape[:-1].numel():
            raise InputError(
                f"There are labels for {tuple(targets.shape)} positions and logits for {tuple(logits.shape[:-1])}. "
                "Leave out logits_to_keep, or give shift_labels for the same positions."
            )
        if kept is not None:
            given = (targets != ignored).sum()
            targets = targets.reshape(kept.shape).masked_fill(~kept.to(targets.device), ignored)
            if count is not None:
                # Trainer counted the labels of all the step's batches before any ran. This one keeps its share of the
                # step, and fills it with the mean over the positions that are left.
                share_left = (targets != ignored).sum().clamp(min=1) / given.clamp(min=1)
                count = share_left * (count.to(targets.device) if isinstance(count, Tensor) else count)
        options: dict[str, Tensor | int] = {} if count is None else {"num_items_in_batch": count}
        options |= {} if ignored == IGNORED_LABEL else {"ignore_index": ignored}
        return loss_function(logits, self.labels, logits.shape[-1], shift_labels=targets, **options)


def at_logits(values: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """Of (batch, length), the columns that get logits."""
    if isinstance(logits_to_keep, Tensor):
        logits_to_keep = logits_to_keep.to(values.device)
    return slice_logits_to_keep(values[..., None], logits_to_keep)[..., 0]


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
    pruning: ResolvedPruning
    prompt_mask: Tensor | None  # the caller's own

    def prompt(self) -> Tensor | None:
        """Media belong to the prompt, whatever their labels. Labels that cover a question yield to the other masks."""
        if not self.labelled:
            return self.prompt_mask
        media, covers = any_of(self.media.values()), [self._covers_question(mask) for mask in self.labelled]
        is_known = ~reduce(torch.logical_and, covers) | (self.prompt_mask is not None)
        answers = any_of(mask & ~(own & is_known) for mask, own in zip(self.labelled, covers, strict=True))
        if (
            not self.pruning.settings.needs_question
        ):  # choose as in `generate`, where the prompt does not end on the image
            goes_on = self._labels_opening(answers) | (self.closing_tokens > 0)
            answers = answers & ~(goes_on & (self.numbers == self._media_end() + 1))
        return media | ~answers if self.prompt_mask is None else (media | ~answers) & self.prompt_mask

    def media_outside_answers(self) -> dict[str, Tensor]:
        """`media` without the labelled placeholders, except in rows that are labelled from their start."""
        labelled = any_of(self.labelled)
        answers = labelled & ~self._labels_opening(labelled)
        return {kind: mask & ~answers for kind, mask in self.media.items()}

    def warn_if_unlike_generate(self) -> None:
        """Syncs with the device once, and only if the method could be misled."""
        settings = self.pruning.settings
        if self.prompt_mask is not None or not settings.needs_question:
            return
        pruned = [mask.any(1, keepdim=True) for kind, mask in self.media.items() if self.pruning.tokens_for(kind)]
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
