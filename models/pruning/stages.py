"""How a stage shortens all rows of a batch at once."""

from dataclasses import replace
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batching import Ragged, length_mask, own_precision, send, split_rows, take
from ..vision.attention_stats import NEWLINE, ProjectorInputs
from .budget import BEFORE_LAYERS
from .merging import batch_cluster_means
from .report import StageReport
from .rows import REMOVED, Rows, Shortening
from .scoring import NO_CLUSTER, Arrangement, BatchChoice, BatchStep, BatchView, Choice
from .settings import PruningSettings


class LayerStates(NamedTuple):
    """What a layer saw, as in `BatchView`. Here `attention_stats` has an entry for every token."""

    outputs: Tensor
    queries: Tensor | None = None
    keys: Tensor | None = None
    scaling: float = 1.0
    past_visible: Tensor | None = None
    rotation: tuple[Tensor, Tensor] | None = None
    attention_stats: Tensor | None = None

    def view(self, visual: Ragged, raters: Ragged, lengths: np.ndarray) -> BatchView:
        queries, keys = (self.outputs[:, :0] if part is None else part for part in (self.queries, self.keys))
        stats = None if self.attention_stats is None else take(self.attention_stats, visual.values)
        layer = queries, keys, self.scaling, self.past_visible, self.outputs
        return BatchView(*layer, visual, raters, lengths, self.rotation, stats)


def shorten(settings: PruningSettings, layer: int, rows: Rows, seen: LayerStates) -> tuple[Tensor, Rows]:
    """Apply the stage that follows `layer`. The method runs where the states are, and `rows` stay on their device."""
    states, device, chosen = seen.outputs, seen.outputs.device, {}
    first_positions = rows.positions[:, :1]
    with own_precision(device):
        for index, group in enumerate(rows.groups):
            if any(steps := group.steps_at(layer)):
                tokens, step = rows.tokens_of(index), BatchStep.of_rows(steps, group.counts)
                inputs = rows.projector_inputs if layer == BEFORE_LAYERS else None
                inputs = inputs and inputs.at(tokens.select(rows.columns.values).values.to(device))
                with torch.no_grad():
                    view = seen.view(tokens.to(device), rows.raters_of(index, device), rows.lengths)
                    choice = _choose(settings, step, view._replace(projector_inputs=inputs))
                if inputs is not None and choice.arrangement is not None:
                    states, choice = merged_before_projector(states, view.visual, step, choice, inputs)
                chosen[index] = tokens, step, choice.to(rows.device)
        states = states[:, : rows.width]
        for turn, (index, (tokens, step, choice)) in enumerate(chosen.items()):
            rows = _apply(rows, index, rows.tokens_of(index) if turn else tokens, step, choice)
            states = rows.history[-1].apply(states)
    if settings.renumber_positions:
        has_step = np.any([[own is not None for own in step.steps] for _, step, _ in chosen.values()], axis=0)
        counted = first_positions + torch.arange(rows.width, device=rows.device)
        rows = replace(rows, positions=counted.where(send(has_step[:, None], rows.device), rows.positions))
    return states, rows


def _choose(settings: PruningSettings, step: BatchStep, view: BatchView) -> BatchChoice:
    if type(settings).choose is PruningSettings.choose:
        return settings.choose_batch(step, view)
    choices = []
    for index, own in enumerate(step.steps):
        everything = torch.arange(int(view.visual.lengths[index]), device=view.outputs.device)
        choices.append(settings.choose(own, view.row(index)) if own else Choice(everything, *[everything[:0]] * 4))
    return BatchChoice.of_rows(choices)


def merged_before_projector(
    states: Tensor, visual: Ragged, step: BatchStep, choice: BatchChoice, inputs: ProjectorInputs
) -> tuple[Tensor, BatchChoice]:
    """The states with the class tokens and the merged ones in their places, and a choice that has no more to add."""
    assert choice.arrangement is not None
    added_to, holds_class, *_ = choice.arrangement
    kept, centres = choice.order.span(0, step.kept), choice.centres
    sums = take(inputs.states, centres.values)
    if step.clusters.any():
        sums = sums + batch_cluster_means(inputs.states, added_to, sums.shape[1])
    new = inputs.project(torch.cat([take(inputs.class_states, kept.values), sums], dim=1)).to(states)
    is_patch = inputs.tiles.gather(1, centres.values) != NEWLINE
    is_new = torch.cat([holds_class.gather(1, kept.values) & ~kept.padding, is_patch & ~centres.padding], dim=1)
    spare = states.shape[1]  # takes what is not needed
    places = visual.values.gather(1, torch.cat([kept.values, centres.values], dim=1)).masked_fill(~is_new, spare)
    states = pad(states, (0, 0, 0, 1)).scatter(1, places[..., None].expand_as(new), new)[:, :spare]
    nothing = added_to.with_values(torch.full_like(added_to.values, NO_CLUSTER))
    return states, choice._replace(arrangement=choice.arrangement._replace(added_to=nothing))


def _apply(rows: Rows, index: int, tokens: Ragged, step: BatchStep, choice: BatchChoice) -> Rows:
    """Without an `Arrangement`, merged tokens go after the group's last image or clip, and others keep their order."""
    group, device, count = rows.groups[index], rows.device, int(step.clusters.max())
    ordered, centres = choice.order.select(tokens.values), choice.centres.select(tokens.values)
    width = ordered.values.shape[1]
    is_gone = length_mask(group.counts, width) & ~length_mask(step.kept, width)
    removal = send(REMOVED * is_gone, device)
    counts = step.kept + step.clusters
    lengths = rows.lengths - group.counts + counts
    if choice.arrangement is None:
        new_ranks = np.where(length_mask(step.clusters, count), group.end_ranks[:, None], REMOVED)
        ranks = torch.cat([rows.ranks.scatter_add(1, ordered.values, removal), send(new_ranks, device)], dim=1)
        in_order: tuple[Tensor, Tensor] = ranks.sort(stable=True)
    else:
        in_order = arranged(rows.ranks, tokens, ordered, centres, removal, choice.arrangement)
    ranks, order = (part[:, : lengths.max()] for part in in_order)
    own_indices = torch.arange(rows.width, device=device).expand(len(lengths), -1)
    sources = Ragged(torch.cat([own_indices, centres.values], dim=1).gather(1, order), lengths)
    reports = group.reports
    if rows.has_reports:
        reports = [*map(add, reports, _reports(rows, step, choice, ordered, centres))]
    shortening = Shortening(ordered.span(step.kept, step.merged).values, choice.clusters, count, order)
    if choice.arrangement is not None:
        shortening = Shortening(tokens.values, choice.arrangement.added_to, count, order, centres.values)
    return replace(
        rows,
        columns=sources.select(rows.columns.values),
        positions=rows.positions.gather(1, sources.values),
        image_start=rows.image_start.gather(1, sources.values),
        group_ids=rows.group_ids.gather(1, sources.values),
        ranks=ranks,
        groups=(*rows.groups[:index], replace(group, counts=counts, reports=reports), *rows.groups[index + 1 :]),
        history=(*rows.history, shortening),
    )


def arranged(
    ranks: Tensor, tokens: Ragged, ordered: Ragged, centres: Ragged, removal: Tensor, arrangement: Arrangement
) -> tuple[Tensor, Tensor]:
    """The sorted ranks of the rows' tokens and the clusters, and their order. A token takes its anchor's rank."""
    own = ranks.gather(1, tokens.values)
    ranks = ranks.scatter_add(1, tokens.values, tokens.masked(own.gather(1, arrangement.anchors) - own, 0))
    offsets = torch.zeros_like(ranks).scatter_add(1, tokens.values, tokens.masked(arrangement.offsets, 0))
    new_ranks = centres.masked(ranks.gather(1, centres.values), REMOVED)
    ranks = torch.cat([ranks.scatter_add(1, ordered.values, removal), new_ranks], dim=1)
    by_offset = torch.cat([offsets, offsets.gather(1, centres.values)], dim=1).argsort(stable=True)
    ranks, order = ranks.gather(1, by_offset).sort(stable=True)
    return ranks, by_offset.gather(1, order)


def _reports(
    rows: Rows, step: BatchStep, choice: BatchChoice, ordered: Ragged, centres: Ragged
) -> list[tuple[StageReport, ...]]:
    """For each row, its report on this stage, if it has one. Kept, merged and dropped tokens are sorted in one go."""
    columns, device = rows.columns.values + rows.past, rows.device
    sizes = step.kept, step.merged, ordered.lengths - step.kept - step.merged
    parts = sum(~length_mask(end, ordered.values.shape[1]) for end in np.cumsum(sizes, axis=0))
    offsets = send(REMOVED * np.asarray(parts), device)
    in_order, order = (columns.gather(1, ordered.values) + offsets).sort()
    kept, merged, dropped = split_rows(in_order - offsets, *sizes)
    new = into = merged
    if step.clusters.any():
        centre_columns = columns.gather(1, centres.values)
        members = Ragged(order, ordered.lengths).span(step.kept, step.merged)
        among_merged = members.masked(members.values - send(step.kept[:, None], device), 0)
        (into,) = split_rows(centre_columns.gather(1, choice.clusters.values.gather(1, among_merged)), step.merged)
        (new,) = split_rows(centre_columns, step.clusters)
    return [
        (StageReport(own.layer, *fields),) if own else ()
        for own, *fields in zip(step.steps, kept, dropped, merged, into, new, strict=True)
    ]
