"""Where the visual and audio tokens of a batch lie, and the plan for each row.

Rows are packed to the left, and each has its own budget and raters, so none depends on its neighbours. Every size is
known on the host from the start, so a stage never waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...utils.checks import InputError
from ..batching import Ragged, length_mask, own_precision, pad_rows, send, take
from ..vision.attention_stats import ProjectorInputs
from .budget import BEFORE_LAYERS, Plan, Step
from .merging import batch_cluster_means
from .report import StageReport
from .settings import PruningSettings, ResolvedPruning

PROFILER_LABEL = "leanvlm::prune"  # names all choosing and merging in a torch.profiler trace
TEXT = -1  # the group of a token that has no budget
REMOVED = 1 << 32  # added to a token's rank, it sorts the token behind the end of its row


@dataclass(frozen=True, eq=False)
class TokenGroup:
    """The tokens that share one budget in each row. Every field has an entry for each row, and is on the host."""

    counts: np.ndarray
    plans: Sequence[Plan]
    raters: Sequence[np.ndarray]  # counted back from the row's end, which stays as it is: -1 is its last token
    end_ranks: np.ndarray  # the rank that a merged token gets, just behind the group's last token
    reports: Sequence[tuple[StageReport, ...]]

    def steps_at(self, layer: int) -> list[Step | None]:
        return [next((step for step in plan if step.layer == layer), None) for plan in self.plans]


class Shortening(NamedTuple):
    """What one stage did to one group. It can be done again to any values that go with the tokens."""

    merged: Tensor  # (batch, merged), indices into the rows before
    clusters: Ragged
    most_clusters: int  # in a row
    order: Tensor  # (batch, new width), indices into the rows before, followed by the clusters
    centres: Tensor | None = None  # (batch, clusters), the tokens to which the means are added, if any

    def apply(self, states: Tensor) -> Tensor:
        if self.most_clusters:
            means = batch_cluster_means(take(states, self.merged), self.clusters.to(states.device), self.most_clusters)
            states = torch.cat([states, means if self.centres is None else means + take(states, self.centres)], dim=1)
        return take(states, self.order)


@dataclass(frozen=True, eq=False)
class Rows:
    """The live tokens of a batch. The tensors are (batch, width), and mean nothing beyond a row's length."""

    columns: Ragged  # in this call's input; a merged token has its centre's
    positions: Tensor
    image_start: Tensor  # as in `CacheMetadata`
    group_ids: Tensor  # indices into `groups`, or `TEXT`
    ranks: Tensor  # the tokens' order: odd for those of the input, and even for merged ones
    groups: tuple[TokenGroup, ...]  # the visual tokens; then the audio tokens, if they have a budget
    past: int  # the columns that the cache held before this call
    first_columns: Ragged  # `columns` before any stage
    history: tuple[Shortening, ...] = ()
    projector_inputs: ProjectorInputs | None = None  # for each of the call's columns
    has_reports: bool = True

    @property
    def lengths(self) -> np.ndarray:
        return self.columns.lengths

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    @property
    def device(self) -> torch.device:
        return self.positions.device

    def has_stage(self, layer: int) -> bool:
        return any(any(group.steps_at(layer)) for group in self.groups)

    def tokens_of(self, group: int) -> Ragged:
        counts = self.groups[group].counts
        others = self.columns.masked(self.group_ids, TEXT) != group
        return Ragged(others.to(torch.uint8).argsort(stable=True), self.lengths).span(0, counts)

    def raters_of(self, group: int, device: torch.device) -> Ragged:
        pairs = zip(self.groups[group].raters, self.lengths, strict=True)
        return Ragged.from_host([raters + length for raters, length in pairs], device)

    def of_live_tokens(self, values: Tensor) -> Tensor:
        """From a value for each of the call's columns, one for each live token. A merged one has its members' mean."""
        values = self.first_columns.to(values.device).masked(take(values, self.first_columns.values), 0)
        with own_precision(values.device):
            for shortening in self.history:
                values = shortening.apply(values)
        return values


def find_rows(
    pruning: ResolvedPruning,
    depth: int,
    embeddings: Tensor,  # (batch, length, hidden)
    *,
    real: Tensor,  # this and the other tensors: (batch, length)
    visual: Tensor,
    prompt: Tensor,
    positions: Tensor,
    past: int,
    skipped: Tensor | None = None,  # tokens to leave out as if they had never been there
    audio: Tensor | None = None,
) -> tuple[Rows, Tensor]:
    """Plan each row and find its raters. Also gives the rows' embeddings. At most two host-device syncs."""
    skipped, audio = (torch.zeros_like(real) if mask is None else mask for mask in (skipped, audio))
    table = torch.stack([part.long() for part in (real, skipped, prompt, positions, visual, audio)], dim=1)
    rows = _joined([plan_row(pruning, depth, masks, past) for masks in table.cpu().numpy()], past, embeddings.device)
    rows = replace(rows, projector_inputs=pruning.projector_inputs, has_reports=pruning.has_reports)
    states = rows.of_live_tokens(embeddings)
    if not any(len(question) for group in rows.groups for question in group.raters):
        return rows, states
    questions = [rows.raters_of(index, rows.device) for index in range(len(rows.groups))]
    with torch.no_grad(), own_precision(states.device):
        masks = [_find_raters(pruning.settings, states, rows.tokens_of(i), text) for i, text in enumerate(questions)]
    on_host = np.split(torch.cat(masks, dim=1).cpu().numpy(), np.cumsum([mask.shape[1] for mask in masks[:-1]]), axis=1)
    groups = []
    for group, chosen in zip(rows.groups, on_host, strict=True):
        raters = [text[is_rater[: len(text)]] for text, is_rater in zip(group.raters, chosen, strict=True)]
        groups.append(replace(group, raters=raters))
    return replace(rows, groups=tuple(groups)), states


def first_layer_length(
    pruning: ResolvedPruning, depth: int, *, visual: np.ndarray, skipped: np.ndarray, audio: np.ndarray
) -> int:
    """How many of an unpadded prompt's tokens enter the first layer. The masks are (length,)."""
    everywhere = np.ones_like(visual)
    row = plan_row(
        pruning, depth, np.stack([everywhere, skipped, everywhere, np.arange(len(visual)), visual, audio]), 0
    )
    early = [(index, plan[0]) for index, plan in enumerate(row.plans) if plan and plan[0].layer == BEFORE_LAYERS]
    return len(row.columns) - sum(int((row.group_ids == index).sum()) - step.remaining for index, step in early)


def _find_raters(settings: PruningSettings, embeddings: Tensor, visual: Ragged, text: Ragged) -> Tensor:
    if not text.lengths.any():
        return text.padding
    if type(settings).find_raters is PruningSettings.find_raters:
        return settings.find_batch_raters(embeddings, visual, text)
    masks = [
        settings.find_raters(states[visual.row(row)], states[text.row(row)]) if length else text.row(row)
        for row, (states, length) in enumerate(zip(embeddings, text.lengths, strict=True))
    ]
    return pad_sequence([mask.bool() for mask in masks], batch_first=True)


class RowPlan(NamedTuple):
    columns: np.ndarray
    positions: np.ndarray
    image_start: np.ndarray
    group_ids: np.ndarray
    plans: list[Plan]  # one for each group
    question: np.ndarray  # the prompt from the last grouped token to the first answer, counted back from the row's end


def plan_row(pruning: ResolvedPruning, depth: int, masks: np.ndarray, past: int) -> RowPlan:
    """`masks` (6, length) has the real, skipped and prompt tokens, the positions, and the visual and audio tokens."""
    real, skipped = masks[0] > 0, masks[0] * masks[1]
    if (np.diff(masks[3, real]) < 0).any():
        raise InputError("position_ids start again within a row. Pruning needs one sample per row: pad, do not pack.")
    if skipped[real][-1:].any():
        raise InputError("A row ends with an image token that the tower left out. Put the question after the image.")
    columns = np.flatnonzero(real & (skipped == 0))
    is_prompt, positions, is_visual, is_audio = masks[2:, columns]
    budgets = [(pruning.settings, np.flatnonzero(is_visual * (pruning.tokens is not None)))]
    budgets += [(pruning.audio, np.flatnonzero(is_audio))] if pruning.audio else []
    prompt_end = max(_end(tokens) for _, tokens in budgets)
    prompt_end += int(np.append(is_prompt[prompt_end:], 0).argmin())
    # The prompt's last token predicts the answer: it stays, image or not.
    budgets = [(own, tokens[tokens < prompt_end - 1]) for own, tokens in budgets]
    question = np.arange(max(_end(tokens) for _, tokens in budgets), prompt_end)
    group_ids, plans, changed = np.full(len(columns), TEXT), [], [np.flatnonzero(skipped)]
    for index, (own, tokens) in enumerate(budgets):
        group_ids[tokens] = index
        plans.append(own.plan(len(tokens), depth) if len(tokens) else ())
        changed += [columns[tokens]] if plans[-1] else []
    if skipped.any():
        changed.append(columns[np.flatnonzero(is_visual[:-1])])
    together, image_start = np.concatenate(changed), columns.copy()
    if len(together):
        image_start[(together.min() < columns) & (columns <= together.max())] = together.min()
    positions = positions - skipped.cumsum()[columns]
    return RowPlan(columns, positions, image_start + past, group_ids, plans, question - len(columns))


def _end(tokens: np.ndarray) -> int:
    return int(tokens[-1]) + 1 if len(tokens) else 0


def _joined(rows: Sequence[RowPlan], past: int, device: torch.device) -> Rows:
    """Rows whose raters are still the whole question."""
    lengths = np.array([len(row.columns) for row in rows])
    ranks = np.where(length_mask(lengths, lengths.max()), 2 * np.arange(lengths.max()) + 1, REMOVED)
    fields = [pad_rows(field) for field in zip(*(row[:4] for row in rows), strict=True)]
    columns, positions, image_start, group_ids, order = send(np.stack([*fields, ranks]), device)
    groups = []
    for index, plans in enumerate(zip(*(row.plans for row in rows), strict=True)):
        tokens = [np.flatnonzero(row.group_ids == index) for row in rows]
        raters = [row.question if plan else row.question[:0] for row, plan in zip(rows, plans, strict=True)]
        counts, ends = np.array([(len(own), _end(own)) for own in tokens]).T
        groups.append(TokenGroup(counts, plans, raters, 2 * ends, [()] * len(rows)))
    first = Ragged(columns, lengths)
    return Rows(first, positions, image_start, group_ids, order, tuple(groups), past, first)
