"""What a method sees at a stage, the attention scores that it can draw from that, and what it decides."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...utils.checks import InputError
from ..batching import Ragged, send
from ..vision.attention_stats import ProjectorInputs
from .budget import Step

NO_CLUSTER = -1
RATERS_AT_ONCE = 64  # bounds the memory of scoring, however long the question is


class RowView(NamedTuple):
    """One row, without padding, as a layer saw it. `keys` starts with the cached ones.

    Before the first layer, `outputs` are the embeddings, and `queries` and `keys` are empty.
    """

    queries: Tensor  # (heads, length, head_dim), after RoPE
    keys: Tensor  # (kv_heads, past + length, head_dim), after RoPE
    scaling: float
    past_visible: Tensor | None  # (past,), false on the cache's empty slots
    outputs: Tensor  # (length, hidden)
    visual: Tensor  # (visual,), indices into length: the tokens to choose among, which may also be audio tokens
    raters: Tensor  # (raters,), indices into length
    rotation: tuple[Tensor, Tensor] | None = None  # RoPE's cosines and sines, (length, head_dim)
    attention_stats: Tensor | None = None  # (visual, 1 + key size), the vision encoder's; before layer 0 only


class BatchView(NamedTuple):
    """The fields of `RowView` for all rows, with the batch as their first dimension and padded on the right."""

    queries: Tensor
    keys: Tensor
    scaling: float
    past_visible: Tensor | None
    outputs: Tensor
    visual: Ragged
    raters: Ragged
    lengths: np.ndarray
    rotation: tuple[Tensor, Tensor] | None = None
    attention_stats: Tensor | None = None
    projector_inputs: ProjectorInputs | None = None  # of the visual tokens; before layer 0 only

    @classmethod
    def of_row(cls, view: RowView) -> "BatchView":
        return cls(
            view.queries[None],
            view.keys[None],
            view.scaling,
            None if view.past_visible is None else view.past_visible[None],
            view.outputs[None],
            Ragged.from_rows([view.visual]),
            Ragged.from_rows([view.raters]),
            np.array([len(view.outputs)]),
            view.rotation and (view.rotation[0][None], view.rotation[1][None]),
            None if view.attention_stats is None else view.attention_stats[None],
        )

    def row(self, index: int) -> RowView:
        length, past = self.lengths[index], self.keys.shape[-2] - self.queries.shape[-2]
        return RowView(
            self.queries[index, ..., :length, :],
            self.keys[index, ..., : past + length, :],
            self.scaling,
            None if self.past_visible is None else self.past_visible[index],
            self.outputs[index, :length],
            self.visual.row(index),
            self.raters.row(index),
            self.rotation and (self.rotation[0][index, :length], self.rotation[1][index, :length]),
            None if self.attention_stats is None else self.attention_stats[index, : self.visual.lengths[index]],
        )


View = TypeVar("View", RowView, BatchView)


def without_positions(view: View) -> View:
    """Undo RoPE, so that attention follows content alone (Endo et al., "Feather the Throttle", ICCV 2025).

    Cached tokens are left out, since their rotation is not at hand.
    """
    if view.rotation is None:
        raise InputError("debias needs a layer's rotary positions, so it cannot score before the first layer.")
    cosines, sines = (part.float().unsqueeze(-3) for part in view.rotation)
    scale = cosines**2 + sines**2

    def turned_back(states: Tensor) -> Tensor:
        first, second = states.float().chunk(2, dim=-1)
        return (states * cosines + torch.cat([second, -first], dim=-1) * sines) / scale

    own_keys = view.keys[..., -view.outputs.shape[-2] :, :]
    return view._replace(queries=turned_back(view.queries), keys=turned_back(own_keys), past_visible=None)


def with_heads(view: BatchView, heads: Sequence[int]) -> BatchView:
    """As if the layer had only these query heads, each with its own keys."""
    count, kv_heads = view.queries.shape[1], view.keys.shape[1]
    queries = torch.stack([view.queries[:, head] for head in heads], dim=1)
    keys = torch.stack([view.keys[:, head * kv_heads // count] for head in heads], dim=1)
    return view._replace(queries=queries, keys=keys)


def last_tokens(text: Ragged, device: torch.device) -> Tensor:
    """A mask of each row's last token: (batch, text)."""
    return send(np.arange(text.values.shape[1]) == text.lengths[:, None] - 1, device)


def rater_attention(view: RowView | BatchView) -> Tensor:
    """The attention that each visual token gets, averaged over heads and raters. Only the raters' rows are computed."""
    if isinstance(view, RowView):
        return rater_attention(BatchView.of_row(view))[0]
    batch, heads, length, head_dim = view.queries.shape
    _, kv_heads, total, _ = view.keys.shape
    past = total - length
    keys = view.keys.float().flatten(0, 1).mT  # (batch * kv_heads, head_dim, total)
    slots = torch.arange(-past, length, device=keys.device)
    received = keys.new_zeros(batch, total)
    for raters in view.raters.chunks(RATERS_AT_ONCE):
        indices = raters.values.view(batch, 1, -1, 1)
        queries = view.queries.gather(2, indices.expand(-1, heads, -1, head_dim)).float()
        logits = queries.reshape(batch * kv_heads, -1, head_dim).bmm(keys).view(batch, heads, -1, total) * view.scaling
        unseen = slots > indices  # (batch, 1, raters, total)
        if view.past_visible is not None:
            unseen |= pad(~view.past_visible, (0, length))[:, None, None]
        received += raters.masked(logits.masked_fill_(unseen, -torch.inf).softmax(-1), 0, dim=2).sum((1, 2))
    return received[:, past:].gather(1, view.visual.values) / (heads * view.raters.divisor)


def ranking(scores: Tensor) -> Tensor:
    """Indices from the best score to the worst. Of equal scores, the earlier comes first."""
    return scores.argsort(descending=True, stable=True)


class Choice(NamedTuple):
    """What a stage does with one row. All but `clusters` are indices into its visual tokens."""

    kept: Tensor  # (kept,)
    dropped: Tensor  # (dropped,)
    merged: Tensor  # (merged,)
    clusters: Tensor  # (merged,), indices into centres
    centres: Tensor  # (clusters,), in the order in which the new tokens stand


class BatchStep(NamedTuple):
    """The `Step` of each row, field by field. A row that has none keeps all of its tokens."""

    steps: Sequence[Step | None]
    kept: np.ndarray
    merged: np.ndarray
    clusters: np.ndarray

    @classmethod
    def of_rows(cls, steps: Sequence[Step | None], tokens: np.ndarray) -> "BatchStep":
        return cls(steps, *np.array([step[1:] if step else (n, 0, 0) for step, n in zip(steps, tokens, strict=True)]).T)

    @property
    def layer(self) -> int:
        return next(step.layer for step in self.steps if step)


class Arrangement(NamedTuple):
    """In place of the usual merging, where a cluster becomes its mean and follows the last image: (batch, visual)."""

    added_to: Ragged  # a cluster becomes its centre plus the mean of the tokens that name it here. Or `NO_CLUSTER`
    holds_class: Tensor  # true on kept tokens that give their place to their tile's class token
    anchors: Tensor  # the visual token beside which a kept token or a centre's cluster stands
    offsets: Tensor  # their order there: below 0 before the anchor, and above 0 after it


class BatchChoice(NamedTuple):
    """The `Choice` of each row."""

    order: Ragged  # all of a row's visual tokens: the kept ones, then the merged ones, then the dropped ones
    clusters: Ragged
    centres: Ragged
    arrangement: Arrangement | None = None

    def to(self, device: torch.device) -> "BatchChoice":
        own = self.arrangement and Arrangement._make(part.to(device) for part in self.arrangement)
        return BatchChoice(self.order.to(device), self.clusters.to(device), self.centres.to(device), own)

    @classmethod
    def without_merging(cls, order: Ragged) -> "BatchChoice":
        return cls(order, order.empty, order.empty)

    @classmethod
    def of_rows(cls, choices: Sequence[Choice]) -> "BatchChoice":
        rows = [(torch.cat([one.kept, one.merged, one.dropped]), one.clusters, one.centres) for one in choices]
        order, clusters, centres = map(Ragged.from_rows, zip(*rows, strict=True))
        return cls(order, clusters, centres)

    def row(self, index: int, step: Step) -> Choice:
        kept, merged, dropped = self.order.row(index).tensor_split([step.kept, step.kept + step.merged])
        return Choice(kept, dropped, merged, self.clusters.row(index), self.centres.row(index))
