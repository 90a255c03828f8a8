"""The targets of one `forward`, and the loss over the positions that pruning left."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_utils import slice_logits_to_keep

IGNORED_LABEL = -100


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
        marks = [] if self.labels is None else [self._in_columns(self.labels, like, logits_to_keep)]
        if self.shift_labels is not None:
            marks.append(pad(self._in_columns(self.shift_labels, like, logits_to_keep)[:, :-1], (1, 0)))
        return marks

    def _in_columns(self, labels: Tensor, like: Tensor, logits_to_keep: int | Tensor) -> Tensor:
        marks = (labels != self.ignore_index).to(like.device)
        if marks.numel() == like.numel():
            return marks.reshape(like.shape)
        columns = at_logits(torch.arange(like.shape[1], device=like.device).expand_as(like), logits_to_keep)
        if marks.shape != columns.shape:
            raise ValueError(
                f"Labels must have the input's shape {tuple(like.shape)}; got {tuple(labels.shape)}. "
                "Make them from the processor's input_ids, in which each image has all its tokens."
            )
        return torch.zeros_like(like).scatter(1, columns, marks)

    def loss(self, loss_function: Callable[..., Tensor], logits: Tensor, kept: Tensor | None) -> Tensor | None:
        """`kept` marks the logits' positions that have an output. The others leave both the sum and the divisor."""
        if self.labels is None:
            return None
        ignored, targets, count = self.ignore_index, self.shift_labels, self.num_items_in_batch
        if targets is None:
            targets = pad(self.labels[:, 1:], (0, 1), value=ignored)
        if targets.numel() != logits.shape[:-1].numel():
            raise ValueError(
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
