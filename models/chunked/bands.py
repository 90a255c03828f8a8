"""The bands of a page: pruning each before the language model, and scoring pages by their vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from ...utils.checks import InputError
from ..batching import own_precision
from ..pruning.merging import cluster_means
from ..pruning.scoring import RowView
from ..pruning.settings import PruningSettings

BLANK_SPREAD = 0.12  # in `pixel_values`; that is 15 of 255 levels where they run from -1 to 1
Vectors = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]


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
    attention_stats: Tensor | None,
) -> Shortened:
    """One row. Methods see the first `width` values of `states` (length, size); the others just follow their token.

    Each band has its own budget, so each keeps a token, and no merged token mixes two bands.
    """
    everything, parts, columns, new_spans, done = torch.arange(len(states), device=states.device), [], [], [], 0
    for start, end in [*spans, (len(states), len(states))]:
        between, band = everything[done:start][real[done:start]], everything[start:end][real[start:end]]
        parts.append(states[between])
        columns.append(between)
        if len(band):
            inked = band if blank is None else band[~blank[band]]
            left = inked if len(inked) else band[len(band) // 2, None]
            tokens, indices = _thinned(settings, states, width, left, attention_stats)
            new_start = sum(map(len, parts))
            new_spans.append((new_start, new_start + len(tokens)))
            parts.append(tokens)
            columns.append(indices)
        done = end
    return Shortened(torch.cat(parts), torch.cat(columns), new_spans)


def _thinned(
    settings: PruningSettings, states: Tensor, width: int, band: Tensor, attention_stats: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The band's remaining tokens in reading order, and their columns."""
    plan = settings.plan(len(band), 1) if settings.drops_tokens else ()
    if not plan:
        return states[band], band
    (step,), seen = plan, states[:, :width]
    with own_precision(states.device):
        with torch.no_grad():
            stats = None if attention_stats is None else attention_stats[band]
            view = RowView(seen[:0], seen[:0], 1.0, None, seen, band, band[:0], attention_stats=stats)
            choice = settings.choose(step, view)
        summaries = cluster_means(states[band[choice.merged]], choice.clusters, step.clusters)
    columns, order = band[torch.cat([choice.kept, choice.centres])].sort()
    return torch.cat([states[band[choice.kept]], summaries])[order], columns


def to_int8(vectors: Tensor) -> Tensor:
    return (127 * vectors.float().tanh()).round().to(torch.int8)


def score_pages(queries: Vectors, pages: Vectors, chunk_mask: Tensor | np.ndarray | None = None) -> Tensor:
    """(queries, pages): the highest cosine with a band of the page, summed over a query's vectors if it has several.

    Args:
        queries: For each query a vector (size,), or several (vectors, size).
        pages: For each page its bands' vectors (bands, size).
        chunk_mask: (pages, bands), false on the padding of `pages`.
    """
    (asked, _), (bands, real) = _padded(queries), _padded(pages)
    if asked.shape[-1] != bands.shape[-1]:
        raise InputError(f"The queries have {asked.shape[-1]} values and the pages {bands.shape[-1]}. Use one model.")
    if chunk_mask is not None:
        real = real & torch.as_tensor(chunk_mask, dtype=torch.bool, device=real.device)
    cosines = torch.einsum("qvs,pbs->qvpb", asked.to(bands.device), bands)  # a query's padding adds 0 to the sum
    return cosines.masked_fill(~real, -torch.inf).amax(3).sum(1)


def _padded(items: Vectors) -> tuple[Tensor, Tensor]:
    if not len(items):
        raise InputError("There is nothing to score. Give at least one query and one page.")
    rows = [normalize(torch.atleast_2d(torch.as_tensor(item)).float(), dim=-1) for item in items]
    return pad_sequence(rows, True), pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in rows], True)
