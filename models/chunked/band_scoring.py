"""From vectors to their stored form, and to the scores of pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence


def to_int8(vectors: Tensor) -> Tensor:
    return (127 * vectors.float().tanh()).round().to(torch.int8)


def score_pages(queries: Any, pages: Any, chunk_mask: Any = None) -> Tensor:
    """(queries, pages): the highest cosine with a band of the page, summed over a query's vectors if it has several.

    Args:
        queries: For each query a vector (size,), or several (vectors, size).
        pages: For each page its bands' vectors (bands, size).
        chunk_mask: (pages, bands), false on the padding of `pages`.
    """
    (asked, _), (bands, real) = _padded(queries), _padded(pages)
    if asked.shape[-1] != bands.shape[-1]:
        raise ValueError(f"The queries have {asked.shape[-1]} values and the pages {bands.shape[-1]}. Use one model.")
    if chunk_mask is not None:
        real = real & torch.as_tensor(chunk_mask, dtype=torch.bool, device=real.device)
    cosines = torch.einsum("qvs,pbs->qvpb", asked.to(bands.device), bands)  # a query's padding adds 0 to the sum
    return cosines.masked_fill(~real, -torch.inf).amax(3).sum(1)


def _padded(items: Sequence[Any]) -> tuple[Tensor, Tensor]:
    if not len(items):
        raise ValueError("There is nothing to score. Give at least one query and one page.")
    rows = [normalize(torch.atleast_2d(torch.as_tensor(item)).float(), dim=-1) for item in items]
    return pad_sequence(rows, True), pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in rows], True)
