"""Shortening a page before the language model reads it, band by band."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..pruning.merging import cluster_means
from ..pruning.rows import own_precision
from ..pruning.scoring import RowView
from ..pruning.settings import PruningSettings

BLANK_SPREAD = 0.12  # in `pixel_values`; that is 15 of 255 levels where they run from -1 to 1


class Shortened(NamedTuple):
    states: Tensor  # (length, size)
    columns: Tensor  # (length,), in the input; a merged token has its centre's
    spans: list[tuple[int, int]]


@torch.no_grad()
def find_blank(pixel_values: Tensor, tokens: int) -> Tensor:
    """Marks one page's tokens whose pixels all have its background colour: the usual one among its plain cells."""
    cells = rearrange(
        pixel_values, "(tokens patches) (rgb pixels) -> tokens rgb (patches pixels)", tokens=tokens, rgb=3
    )
    low, high = (part.float() for part in cells.aminmax(dim=2))
    is_plain, colours = (high - low).amax(1) < BLANK_SPREAD, (high + low) / 2
    if not is_plain.any():
        return is_plain
    background = colours[is_plain].sort(0).values[int(is_plain.sum()) // 2]
    return is_plain & ((colours - background).abs().amax(1) < BLANK_SPREAD)


def shorten_page(
    settings: PruningSettings,
    states: Tensor,
    width: int,
    real: Tensor,
    spans: list[tuple[int, int]],
    blank: Tensor | None,
    cues: Tensor | None,
) -> Shortened:
    """One row. Methods see the first `width` values of `states` (length, size); the others just follow their token.

    Each band has its own budget, so each keeps a token, and no merged token mixes two bands.
    """
    everything, parts, columns, new_spans, done = torch.arange(len(states), device=states.device), [], [], [], 0
    for start, end in [*spans, (len(states), len(states))]:
        between, band = everything[done:start][real[done:start]], everything[start:end]
        parts.append(states[between])
        columns.append(between)
        if len(band):
            inked = band if blank is None else band[~blank[band]]
            tokens, places = _thinned(
                settings, states, width, inked if len(inked) else band[len(band) // 2, None], cues
            )
            new_start = sum(map(len, parts))
            new_spans.append((new_start, new_start + len(tokens)))
            parts.append(tokens)
            columns.append(places)
        done = end
    return Shortened(torch.cat(parts), torch.cat(columns), new_spans)


def _thinned(
    settings: PruningSettings, states: Tensor, width: int, band: Tensor, cues: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The band's remaining tokens in reading order, and their columns."""
    plan = settings.plan(len(band), 1) if settings.drops_tokens else ()
    if not plan:
        return states[band], band
    (step,), seen = plan, states[:, :width]
    with own_precision(states.device):
        with torch.no_grad():
            view = RowView(
                seen[:0], seen[:0], 1.0, None, seen, band, band[:0], cues=None if cues is None else cues[band]
            )
            choice = settings.choose(step, view)
        summaries = cluster_means(states[band[choice.merged]], choice.clusters, step.clusters)
    columns, order = band[torch.cat([choice.kept, choice.centres])].sort()
    return torch.cat([states[band[choice.kept]], summaries])[order], columns
