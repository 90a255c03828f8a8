"""The stages of one row without padding. They need no packing and never wait for the device, so they compile.

The host knows every count. Tokens that only round the row's length up stand at its end, and pass for text.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import Ragged, SingleRow, one_count
from ..vision.attention_stats import ProjectorInputs
from .auto_recipe import Auto
from .budget import Step
from .fastv import FastV
from .pyramiddrop import PyramidDrop
from .rows import REMOVED, TEXT, RowPlan, Rows, Shortening
from .scoring import BatchChoice, BatchStep
from .settings import PruningSettings, ResolvedPruning
from .sparsevlm import SparseVLM
from .stages import LayerStates, arranged, merged_before_projector
from .visionzip import VisionZip

METHODS = (Auto, SparseVLM, FastV, PyramidDrop, VisionZip)  # not their subclasses, which are promised real arrays
# A row's record is a tensor (fields, tokens). These are the fields: those of `Rows`, the rank that a merged token gets,
# the count of tokens that a position stands for, and with mRoPE the three axes.
COLUMN, POSITION, IMAGE_START, GROUP, RANK, END_RANK, COUNTED, AXES = range(8)


class Shortened(NamedTuple):
    states: Tensor
    record: Tensor
    deepstack_features: Tensor | None
    report: tuple[Tensor, ...]  # the tensors of a `StageReport`, if one was wanted


def suits(pruning: ResolvedPruning) -> bool:
    return pruning.audio is None and (pruning.tokens is None or type(pruning.tokens) in METHODS)


def searches_raters(settings: PruningSettings) -> bool:
    """If not, the prompt's last token is the only one."""
    return isinstance(settings, SparseVLM) and not settings.last_token_rates


def record_of(row: RowPlan, by_column: np.ndarray, width: int) -> np.ndarray:
    """`by_column` has the fields from `COUNTED` on, for each column of the input."""
    count, visual = len(row.columns), np.flatnonzero(row.group_ids != TEXT)
    end_ranks = np.full(count, 2 * visual.max(initial=-1) + 2)
    record = np.vstack([*row[:4], end_ranks, end_ranks, by_column[:, row.columns]])
    record = record[:, np.arange(width).clip(max=count - 1)]
    record[GROUP, count:], record[RANK] = TEXT, 2 * np.arange(width) + 1
    return record


def rows_of(record: Tensor, length: int) -> Rows:
    """The first `length` tokens."""
    columns, positions, image_start, group_ids, ranks = record[:END_RANK, None, :length]
    live = Ragged(columns, np.array([length]))
    return Rows(live, positions, image_start, group_ids, ranks, (), 0, live)


def find_raters(settings: PruningSettings, states: Tensor, record: Tensor, visual: int, question: Tensor) -> Tensor:
    """`question` (1, tokens) has indices into the row, and is padded with -1. The result is a mask of it."""
    is_real = question >= 0
    text = SingleRow(question.clamp(min=0), is_real)
    return settings.find_batch_raters(states, _visual_tokens(record, visual), text) & is_real


def shorten_row(
    settings: PruningSettings,
    step: Step,
    visual: int,
    record: Tensor,
    seen: LayerStates,
    raters: tuple[Tensor, Tensor | None],
    inputs: ProjectorInputs | None,
    deepstack_features: Tensor | None,
    has_report: bool,
) -> Shortened:
    """As `shorten`, for a row that has `visual` tokens left. `raters` are indices, with a mask of those that count."""
    states, tokens, width = seen.outputs, _visual_tokens(record, visual), record.shape[1]
    counts = BatchStep([step], one_count(step.kept), one_count(step.merged), one_count(step.clusters))
    view = seen.view(tokens, SingleRow(raters[0].clamp(min=0), raters[1]), one_count(width))
    inputs = None if inputs is None else inputs.at(tokens.values)
    choice = settings.choose_batch(counts, view._replace(projector_inputs=inputs))
    if inputs is not None and choice.arrangement is not None:
        states, choice = merged_before_projector(states, tokens, counts, choice, inputs)
    ordered, centres = choice.order.select(tokens.values), choice.centres.select(tokens.values)
    if choice.arrangement is None:
        ranks = record[RANK].index_fill(0, ordered.values[0, step.kept :], REMOVED)
        ranks, order = torch.cat([ranks, record[END_RANK, : step.clusters]])[None].sort(stable=True)
    else:
        removal = REMOVED * ~tokens.first(counts.kept)
        ranks, order = arranged(record[RANK, None], tokens, ordered, centres, removal, choice.arrangement)
    length = width - visual + step.kept + step.clusters
    order, merged = order[:, :length], ordered.span(counts.kept, counts.merged)
    shortening = Shortening(merged.values, choice.clusters, step.clusters, order)
    if choice.arrangement is not None:
        shortening = Shortening(tokens.values, choice.arrangement.added_to, step.clusters, order, centres.values)
    shorter = torch.cat([record, record[:, centres.values[0]]], dim=1)[:, order[0]]
    shorter[RANK] = ranks[0, :length]
    if settings.renumber_positions:
        shorter[POSITION] = record[POSITION, 0] + torch.arange(length, device=record.device)
    deepstack_features = None if deepstack_features is None else shortening.apply(deepstack_features)
    report = _report(record[COLUMN], step, choice, ordered, centres) if has_report else ()
    return Shortened(shortening.apply(states), shorter, deepstack_features, report)


def _visual_tokens(record: Tensor, count: int) -> SingleRow:
    return SingleRow(record[GROUP].argsort(descending=True, stable=True)[None, :count])


def _report(columns: Tensor, step: Step, choice: BatchChoice, ordered: Ragged, centres: Ragged) -> tuple[Tensor, ...]:
    named, new, end = columns[ordered.values[0]], columns[centres.values[0]], step.kept + step.merged
    merged, order = named[step.kept : end].sort()
    into = new[choice.clusters.values[0, order]]
    return named[: step.kept].sort().values, named[end:].sort().values, merged, into, new
