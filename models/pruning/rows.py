"""Where a row's visual and audio tokens lie, and how a stage shortens the row.

Rows are handled one by one and without their padding, so none can depend on its neighbours. Every size is known on the
host from the start, so a stage never waits for the device.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .budget import Plan, Step
from .merging import cluster_means
from .report import StageReport
from .scoring import RowView
from .settings import Choice, PruningSettings

PROFILER_LABEL = "leanvlm::prune"  # names all choosing and merging in a torch.profiler trace

Steps = Sequence[Step | None]  # one for each pool of a row


@dataclass(frozen=True, eq=False)
class Pool:
    """The tokens of a row that share one budget. The tensors are indices into the row."""

    tokens: Tensor
    raters: Tensor
    end: Tensor  # (1,), the token that followed the pool's last; merged tokens go before it
    plan: Plan = ()
    reports: tuple[StageReport, ...] = ()

    def moved(self, places: Tensor) -> "Pool":
        return replace(self, tokens=places[self.tokens], raters=places[self.raters], end=places[self.end])

    def to(self, device: torch.device) -> "Pool":
        return replace(self, tokens=self.tokens.to(device), raters=self.raters.to(device), end=self.end.to(device))


@dataclass(frozen=True, eq=False)
class Row:
    """The live tokens of one row."""

    columns: Tensor  # (length,), in the whole sequence; a merged token has its centre's
    positions: Tensor  # (length,)
    is_merged: Tensor  # (length,)
    pools: tuple[Pool, ...]  # the visual tokens; then the audio tokens, if they have a budget
    span: tuple[int, int] = (0, 0)  # the first and last column of the media that were pruned together

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def image_start(self) -> Tensor:
        """For each token, the first column of `span` if it lies in there, or else its own."""
        return self.columns.masked_fill((self.columns > self.span[0]) & (self.columns <= self.span[1]), self.span[0])

    def step_at(self, layer: int) -> Steps | None:
        """None if no pool has a step there."""
        steps = [next((step for step in pool.plan if step.layer == layer), None) for pool in self.pools]
        return steps if any(steps) else None

    def to(self, device: torch.device) -> "Row":
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, pools=tuple(pool.to(device) for pool in self.pools))  # type: ignore[arg-type]


def own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep autocast from lowering the float32 arithmetic of choosing."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def find_rows(
    settings: PruningSettings,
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
) -> list[Row]:
    """Plan each row and find its raters. The host reads the device twice, whatever the batch and the stages."""
    skipped, audio = (torch.zeros_like(real) if marks is None else marks for marks in (skipped, audio))
    table = torch.stack([part.long() for part in (real, skipped, prompt, positions, visual, audio)], dim=1)
    rows = [_plan_row(settings, depth, marks, past, embeddings.device) for marks in table.cpu().numpy()]
    with torch.no_grad(), own_precision(embeddings.device):
        marks = [
            settings.find_raters(*(states[row.columns[part] - past] for part in (pool.tokens, pool.raters)))
            if pool.plan
            else pool.raters.bool()
            for row, states in zip(rows, embeddings, strict=True)
            for pool in row.pools
        ]
    on_host = torch.cat(marks).cpu().split([len(mark) for mark in marks])
    chosen = (_send(np.flatnonzero(mark.numpy()), embeddings.device) for mark in on_host)
    return [
        replace(row, pools=tuple(replace(pool, raters=pool.raters[next(chosen)]) for pool in row.pools)) for row in rows
    ]


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def _plan_row(settings: PruningSettings, depth: int, marks: np.ndarray, past: int, device: torch.device) -> Row:
    """A row whose raters are still the whole question: the prompt from the last pooled token to the first answer."""
    real, skipped = marks[0] > 0, marks[0] * marks[1]
    if (np.diff(marks[3, real]) < 0).any():
        raise ValueError("position_ids start again within a row. Pruning needs one sample per row: pad, do not pack.")
    columns = np.flatnonzero(real & (skipped == 0))
    is_prompt, positions, is_visual, is_audio = marks[2:, columns]
    budgets = [(settings, np.flatnonzero(is_visual * settings.drops_tokens))]
    budgets += [(own, np.flatnonzero(is_audio))] if (own := settings.for_audio) else []
    prompt_end = max(_end(tokens) for _, tokens in budgets)
    prompt_end += int(np.append(is_prompt[prompt_end:], 0).argmin())
    # The prompt's last token predicts the answer: it stays, image or not.
    budgets = [(own, tokens[tokens < prompt_end - 1]) for own, tokens in budgets]
    question = np.arange(max(_end(tokens) for _, tokens in budgets), prompt_end)
    pools, changed = [], [*np.flatnonzero(skipped)]
    for own, tokens in budgets:
        plan = own.plan(len(tokens), depth) if len(tokens) else ()
        raters, end = question if plan else question[:0], np.array([_end(tokens)])
        pools.append(Pool(_send(tokens, device), _send(raters, device), _send(end, device), plan))
        changed += [*columns[tokens]] if plan else []
    if skipped.any():
        changed += [*columns[np.flatnonzero(is_visual[:-1])]]
    return Row(
        columns=_send(columns + past, device),
        positions=_send(positions - skipped.cumsum()[columns], device),
        is_merged=torch.zeros(len(columns), dtype=torch.bool, device=device),
        pools=tuple(pools),
        span=(int(min(changed)) + past, int(max(changed)) + past) if changed else (0, 0),
    )


def _end(tokens: np.ndarray) -> int:
    return int(tokens[-1]) + 1 if len(tokens) else 0


def shorten(settings: PruningSettings, steps: Steps, row: Row, view: RowView) -> tuple[Tensor, Row]:
    """Apply one stage to a layer's outputs. `view` is of the whole row: here it is narrowed to each pool."""
    first_position = row.positions[0]
    with own_precision(view.outputs.device):
        with torch.no_grad():
            choices = [
                step and settings.choose(step, _narrowed(view, pool))
                for step, pool in zip(steps, row.pools, strict=True)
            ]
        states = view.outputs
        for index, (step, choice) in enumerate(zip(steps, choices, strict=True)):
            if step is not None and choice is not None:
                states, row = _apply(row, index, step, choice, states)
    if settings.renumber_positions:
        row = replace(row, positions=first_position + torch.arange(len(row), device=states.device))
    return states, row


def _narrowed(view: RowView, pool: Pool) -> RowView:
    return view._replace(
        visual=pool.tokens, raters=pool.raters, cues=None if view.cues is None else view.cues[pool.tokens]
    )


def _apply(row: Row, index: int, step: Step, choice: Choice, states: Tensor) -> tuple[Tensor, Row]:
    """Merged tokens go after the pool's last image or clip; all others keep their order."""
    pool, length = row.pools[index], len(row)
    gone, centres = pool.tokens[torch.cat([choice.dropped, choice.merged])], pool.tokens[choice.centres]
    ranks = (2 * torch.arange(length, device=gone.device) + 1).index_fill(0, gone, 2 * length)
    ranked = torch.cat([ranks, 2 * pool.end.expand(step.clusters)]).argsort(stable=True)  # old tokens, then new ones
    order, places = ranked[: length - len(gone) + step.clusters], ranked.argsort()
    summaries = cluster_means(states[pool.tokens[choice.merged]], choice.clusters, step.clusters)
    pools = [other.moved(places) for other in row.pools]
    pools[index] = replace(
        pools[index],
        tokens=torch.cat([places[pool.tokens[choice.kept]].sort().values, places[length:]]),
        reports=(*pool.reports, _report(step.layer, row.columns[pool.tokens], choice)),
    )
    return torch.cat([states, summaries])[order], replace(
        row,
        columns=torch.cat([row.columns, row.columns[centres]])[order],
        positions=torch.cat([row.positions, row.positions[centres]])[order],
        is_merged=torch.cat([row.is_merged, torch.ones_like(centres, dtype=torch.bool)])[order],
        pools=tuple(pools),
    )


def of_live_tokens(values: Tensor, row: Row, past: int) -> Tensor:
    """From a value for each of the call's columns, one for each live token. A merged token has its members' mean."""
    for stage in (stage for pool in row.pools for stage in pool.reports if len(stage.centres)):
        centres = stage.centres.to(values.device).sort().values
        clusters = torch.searchsorted(centres, stage.merged_into.to(values.device))
        means = cluster_means(values[stage.merged.to(values.device) - past], clusters, len(centres))
        values = values.index_copy(0, centres - past, means)
    return values[row.columns.to(values.device) - past]


def _report(layer: int, columns: Tensor, choice: Choice) -> StageReport:
    centres = columns[choice.centres]
    merged, order = columns[choice.merged].sort()
    kept, dropped = (columns[part].sort().values for part in (choice.kept, choice.dropped))
    return StageReport(layer, kept, dropped, merged, centres[choice.clusters[order]], centres)
