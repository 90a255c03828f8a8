"""DivPrune: the tokens that differ most from each other stay."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..batching import Ragged, chunk_size, take
from .schedule import Scheduled
from .scoring import BatchStep, BatchView

TABLE_WIDTHS = 4  # an MLP's activations are about this many times as wide as the states
TOKENS_AT_ONCE = 64  # at least; it bounds the memory of comparing every token with every other


@dataclass(frozen=True, kw_only=True)
class DivPrune(Scheduled):
    """Before the first layer, pick again and again the token that is farthest from all those picked so far.

    Alvar et al., "DivPrune: Diversity-based Visual Token Pruning for Large Multimodal Models", CVPR 2025,
    https://arxiv.org/abs/2503.02175.

    Args:
        keep: By default a tenth of the tokens stay.
    """

    method: ClassVar[str] = "divprune"
    needs_question: ClassVar[bool] = False
    ratio: ClassVar[float] = 0.1
    published_flags: ClassVar[tuple[str, ...]] = ("renumber_positions",)
    renumber_positions: bool | None = None  # type: ignore[assignment]  # until a model fills it in

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        """Each pick reads all tokens again, so a CPU takes only as many rows at a time as its cache holds."""
        (batch, width), scores = view.visual.values.shape, []
        on_cpu = view.outputs.device.type == "cpu"
        at_once = chunk_size(view.outputs.device, width * view.outputs.shape[2]) if on_cpu else batch
        for rows in (slice(start, start + at_once) for start in range(0, batch, at_once)):
            lengths = view.visual.lengths[rows]
            visual = Ragged(view.visual.values[rows, : max(2, lengths.max())], lengths)
            tokens = normalize(take(view.outputs[rows], visual.values).float(), dim=2)
            picks = _farthest_first(tokens, visual, step.kept[rows])
            chosen = tokens.new_zeros(len(tokens), width + 1).scatter(1, picks.masked(picks.values, width), 1)
            scores.append(chosen[:, :width])
        return torch.cat(scores)


def _farthest_first(tokens: Tensor, visual: Ragged, counts: np.ndarray) -> Ragged:
    """Pick `counts` of each row's unit vectors (batch, visual, hidden), starting with the most isolated one.

    All similarities are kept if they take no more memory than a layer's MLP does. That halves the operations of a pick.
    """
    (batch, width, hidden), transposed = tokens.shape, tokens.mT
    rows, table = torch.arange(batch, device=tokens.device)[:, None], None
    if width <= TABLE_WIDTHS * hidden:
        table = tokens.bmm(transposed)
    at_once = max(TOKENS_AT_ONCE, chunk_size(tokens.device, 4 * batch * width))
    parts = (part.bmm(transposed) for part in tokens.split(at_once, dim=1)) if table is None else [table]
    to_neighbour = torch.cat([visual.masked(part, -torch.inf, dim=2).topk(2).values[..., 1] for part in parts], dim=1)
    picks = [visual.masked(to_neighbour, torch.inf).argmin(1, keepdim=True)]
    if table is not None:
        table.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    nearest = visual.masked(torch.full_like(to_neighbour, -torch.inf), torch.inf)[:, None]  # infinite once picked
    for _ in range(counts.max() - 1):
        if table is None:
            similarity = tokens[rows, picks[-1]].bmm(transposed).scatter_(2, picks[-1][..., None], torch.inf)
        else:
            similarity = table[rows, picks[-1]]
        nearest = nearest.maximum(similarity)
        picks.append(nearest.argmin(2))
    return Ragged(torch.cat(picks, dim=1), counts)
