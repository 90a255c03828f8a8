"""Where a row's visual tokens lie, and how a stage shortens the row.

Rows are handled one by one and without their padding, so none can depend on its neighbours. Every size is known on the
host from the start, so a stage never waits for the device.
"""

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


@dataclass(frozen=True, eq=False)
class Row:
    """The live tokens of one row. Up to the last visual token each is in `visual` or `fixed`; the tail follows."""

    columns: Tensor  # (length,), in the whole sequence; a merged token has its centre's
    positions: Tensor  # (length,)
    is_merged: Tensor  # (length,)
    visual: Tensor  # indices into length
    fixed: Tensor  # indices into length: text and separators
    raters: Tensor  # indices into the tail
    span: tuple[int, int] = (0, 0)  # the first and last column of the images that were pruned together
    plan: Plan = ()
    reports: tuple[StageReport, ...] = ()

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def tail_start(self) -> int:
        return len(self.visual) + len(self.fixed)

    @property
    def image_start(self) -> Tensor:
        """For each token, the first column of `span` if it lies in there, or else its own."""
        return self.columns.masked_fill((self.columns > self.span[0]) & (self.columns <= self.span[1]), self.span[0])

    def step_at(self, layer: int) -> Step | None:
        return next((step for step in self.plan if step.layer == layer), None)

    def to(self, device: torch.device) -> "Row":
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


def own_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep autocast from lowering the float32 arithmetic of choosing."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def find_rows(
    settings: PruningSettings,
    depth: int,
    embeddings: Tensor,  # (batch, length, hidden)
    *,
    real: Tensor,  # this and the next three: (batch, length)
    visual: Tensor,
    prompt: Tensor,
    positions: Tensor,
    past: int,
    skipped: Tensor | None = None,  # tokens to leave out as if they had never been there
) -> list[Row]:
    """Plan each row and find its raters. The host reads the device twice, whatever the batch and the stages."""
    skipped = torch.zeros_like(real) if skipped is None else skipped
    table = torch.stack([part.long() for part in (real, skipped, visual, prompt, positions)], dim=1).cpu().numpy()
    rows = [_plan_row(settings, depth, marks, past, embeddings.device) for marks in table]
    with torch.no_grad(), own_precision(embeddings.device):
        marks = [
            settings.find_raters(
                *(states[row.columns[part] - past] for part in (row.visual, row.tail_start + row.raters))
            )
            if row.plan
            else row.raters.bool()
            for row, states in zip(rows, embeddings, strict=True)
        ]
    on_host = torch.cat(marks).cpu().split([len(mark) for mark in marks])
    raters = [_send(np.flatnonzero(mark.numpy()), embeddings.device) for mark in on_host]
    return [replace(row, raters=chosen) for row, chosen in zip(rows, raters, strict=True)]


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def _plan_row(settings: PruningSettings, depth: int, marks: np.ndarray, past: int, device: torch.device) -> Row:
    """A row whose raters are still the whole question: the prompt tokens from the last image to the first answer."""
    real, skipped = marks[0] > 0, marks[0] * marks[1]
    if (np.diff(marks[-1, real]) < 0).any():
        raise ValueError("position_ids start again within a row. Pruning needs one sample per row: pad, do not pack.")
    columns = np.flatnonzero(real & (skipped == 0))
    is_visual, is_prompt, positions = marks[2:, columns]
    positions = positions - skipped.cumsum()[columns]
    visual = np.flatnonzero(is_visual)
    prompt_end = visual[-1] + 1 if len(visual) else 0
    prompt_end += np.append(is_prompt[prompt_end:], 0).argmin()
    visual = visual[visual < prompt_end - 1]  # the prompt's last token predicts the answer: it stays, image or not
    plan = settings.plan(len(visual), depth) if len(visual) and settings.drops_tokens else ()
    changed = [*columns[visual], *np.flatnonzero(skipped)] if plan or skipped.any() else []
    tail_start = visual[-1] + 1 if len(visual) else 0
    return Row(
        columns=_send(columns + past, device),
        positions=_send(np.ascontiguousarray(positions), device),
        is_merged=torch.zeros(len(columns), dtype=torch.bool, device=device),
        visual=_send(visual, device),
        fixed=_send(np.flatnonzero(is_visual[:tail_start] == 0), device),
        raters=_send(np.arange(prompt_end - tail_start if plan else 0), device),
        span=(int(min(changed)) + past, int(max(changed)) + past) if changed else (0, 0),
        plan=plan,
    )


def shorten(settings: PruningSettings, step: Step, row: Row, view: RowView) -> tuple[Tensor, Row]:
    """Apply one stage to a layer's outputs. Merged tokens go after the last image; all others keep their order."""
    with own_precision(view.outputs.device):
        with torch.no_grad():
            choice = settings.choose(step, view)
        summaries = cluster_means(view.outputs[row.visual[choice.merged]], choice.clusters, step.clusters)
    kept = row.visual[choice.kept].sort().values
    head = torch.cat([row.fixed, kept]).sort().values
    tail = torch.arange(row.tail_start, len(row), device=head.device)
    order = torch.cat([head, row.visual[choice.centres], tail])
    new = torch.arange(len(head), len(head) + step.clusters, device=head.device)
    renumbered = row.positions[0] + torch.arange(len(order), device=head.device)
    return view.outputs[order].index_copy(0, new, summaries), replace(
        row,
        columns=row.columns[order],
        positions=renumbered if settings.renumber_positions else row.positions[order],
        is_merged=row.is_merged[order].index_fill(0, new, True),
        visual=torch.cat([torch.searchsorted(head, kept), new]),
        fixed=torch.searchsorted(head, row.fixed),
        reports=(*row.reports, _report(step.layer, row.columns[row.visual], choice)),
    )


def _report(layer: int, columns: Tensor, choice: Choice) -> StageReport:
    centres = columns[choice.centres]
    merged, order = columns[choice.merged].sort()
    kept, dropped = (columns[part].sort().values for part in (choice.kept, choice.dropped))
    return StageReport(layer, kept, dropped, merged, centres[choice.clusters[order]], centres)
