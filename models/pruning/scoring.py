"""What a method may look at in a pruning layer, and the attention scores that can be drawn from it."""

from typing import NamedTuple

import torch
from torch import Tensor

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
    cues: Tensor | None = None  # (visual, 1 + key size), from `tower_cues`; before the first layer only


def without_positions(view: RowView) -> RowView:
    """Undo RoPE, so that attention follows content alone (Endo et al., "Feather the Throttle", ICCV 2025).

    Cached tokens are left out, since their rotation is not at hand.
    """
    if view.rotation is None:
        raise ValueError("debias needs a layer's rotary positions, so it cannot score before the first layer.")
    cosines, sines = (part.float() for part in view.rotation)

    def turned_back(states: Tensor) -> Tensor:
        first, second = states.float().chunk(2, dim=-1)
        return (states * cosines + torch.cat([second, -first], dim=-1) * sines) / (cosines**2 + sines**2)

    own_keys = view.keys[:, -len(view.outputs) :]
    return view._replace(queries=turned_back(view.queries), keys=turned_back(own_keys), past_visible=None)


def rater_attention(view: RowView) -> Tensor:
    """The attention that each visual token gets, averaged over heads and raters. Only the raters' rows are computed."""
    heads, length, head_dim = view.queries.shape
    kv_heads, total, _ = view.keys.shape
    past = total - length
    keys = view.keys.float().transpose(1, 2)  # (kv_heads, head_dim, total)
    slots = torch.arange(total, device=keys.device)
    received = keys.new_zeros(total)
    for raters in view.raters.split(RATERS_AT_ONCE):
        queries = (
            view.queries[:, raters].float().reshape(kv_heads, -1, head_dim)
        )  # (kv_heads, group * raters, head_dim)
        logits = (queries @ keys).view(heads, -1, total) * view.scaling  # (heads, raters, total)
        unseen = slots > past + raters[:, None]  # (raters, total)
        if view.past_visible is not None:
            unseen[:, :past] = ~view.past_visible
        received += logits.masked_fill(unseen, -torch.inf).softmax(-1).sum((0, 1))
    return received[past + view.visual] / (heads * len(view.raters))


def ranking(scores: Tensor) -> Tensor:
    """Indices from the best score to the worst. Of equal scores, the earlier comes first."""
    return scores.argsort(descending=True, stable=True)
