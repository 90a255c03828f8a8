"""VisionZip's choice as its authors make it: tile by tile, with each tile's class token."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ..batching import Ragged, take
from ..vision.attention_stats import NEWLINE, OVERVIEW
from .merging import nearest_centre
from .scoring import NO_CLUSTER, Arrangement, BatchChoice, BatchStep, BatchView


class Parts(NamedTuple):
    """A partition of each row's tokens. All tensors are (batch, visual), and give a token its own part's value."""

    ids: Tensor  # from 0 up, without gaps

    @classmethod
    def of(cls, labels: Tensor, visual: Ragged) -> "Parts":
        """The padding is a part of its own."""
        in_order, order = visual.masked(labels, torch.iinfo(labels.dtype).max).sort(stable=True)
        return cls(order.scatter(1, order, pad(in_order.diff() != 0, (1, 0)).cumsum(1)))

    def reduced(self, values: Tensor, reduction: str) -> Tensor:
        by_part = torch.zeros_like(self.ids).scatter_reduce(1, self.ids, values.long(), reduction, include_self=False)
        return by_part.gather(1, self.ids)

    def ranks(self, keys: Tensor) -> Tensor:
        """Each token's place in its part, by rising `keys`. Of equal ones, the earlier comes first."""
        order = _order(keys)
        places = order.gather(1, _order(self.ids.gather(1, order))).argsort()
        return places - self.reduced(places, "amin")


class Roles(NamedTuple):
    """Masks of the visual tokens."""

    dominant: Tensor
    target: Tensor  # the tokens into which the rest are merged
    holds_class: Tensor  # the one whose place the tile's class token takes


def choose_by_tile(step: BatchStep, view: BatchView, stats: Tensor) -> BatchChoice:
    """Without `view.projector_inputs`, a tile is a run of visual tokens between text tokens, and has no class token."""
    visual, inputs = view.visual, view.projector_inputs
    runs = pad(visual.values.diff() != 1, (1, 0)).cumsum(1)
    tiles = Parts.of(runs if inputs is None else inputs.tile_labels, visual)
    is_newline = torch.zeros_like(visual.padding) if inputs is None else inputs.tiles == NEWLINE
    has_step = visual.column(step.kept) < visual.column(visual.lengths)
    roles = _roles(step, visual, tiles, stats[..., 0], is_newline, has_step & ~is_newline & (inputs is not None))
    is_kept = roles.dominant | roles.holds_class
    order = visual.with_values(_order(visual.masked(~is_kept, True)))
    centres = visual.with_values(_order(tiles.ids.masked_fill(~roles.target, runs.shape[1]))).span(0, step.clusters)
    clusters = _clusters(stats[..., 1:], tiles, roles.target, centres)
    is_added = ~(roles.dominant | roles.target | is_newline) & (visual.column(step.clusters) > 0)
    added_to = visual.with_values(clusters.masked_fill(~is_added, NO_CLUSTER))
    arrangement = Arrangement(added_to, roles.holds_class, *_placement(view, tiles, roles))
    return BatchChoice(order, order.span(step.kept, step.merged).select(clusters), centres, arrangement)


def _roles(
    step: BatchStep, visual: Ragged, tiles: Parts, attention: Tensor, is_newline: Tensor, may_have_class: Tensor
) -> Roles:
    """The tiles share the row's counts in proportion to their sizes. Newline tokens get only what is left over."""

    def shared_out(counts: Tensor, ranks: Tensor, sizes: Tensor) -> Tensor:
        turns = ((ranks + 0.5) / sizes + is_newline).masked_fill((ranks < 0) | visual.padding, torch.inf)
        return tiles.reduced(counts.scatter(1, _order(turns), counts), "sum")

    ranks, sizes = tiles.ranks(-attention), tiles.reduced(torch.ones_like(is_newline), "sum")
    kept = shared_out(visual.first(step.kept), ranks, sizes)
    targets = shared_out(visual.first(step.clusters), ranks - kept, sizes - kept)
    has_class = may_have_class & (kept > 0)
    dominant_count = kept - has_class.long()
    dominant = ranks < dominant_count
    among_rest, gap = tiles.ranks(dominant), ((sizes - dominant_count) // targets.clamp(min=1)).clamp(min=1)
    target = ~dominant & (among_rest % gap == 0) & (among_rest < gap * targets)
    return Roles(dominant, target, has_class & (tiles.ranks(dominant | target) == 0))


def _clusters(keys: Tensor, tiles: Parts, is_target: Tensor, centres: Ragged) -> Tensor:
    """For every token, the target with the most similar key: in its own tile, unless that has none."""
    if not centres.lengths.any():
        return torch.zeros_like(tiles.ids)
    keys = normalize(keys, dim=2)
    is_elsewhere = tiles.ids[..., None] != centres.select(tiles.ids).values[:, None]
    is_barred = is_elsewhere & (tiles.reduced(is_target, "sum") > 0)[..., None]
    return nearest_centre((-keys.bmm(take(keys, centres.values).mT)).masked_fill(is_barred, torch.inf), centres)


def _placement(view: BatchView, tiles: Parts, roles: Roles) -> tuple[Tensor, Tensor]:
    """`Arrangement`'s anchors and offsets. A tile's class token stands before it, and its merged tokens after it.

    The tiles of a grid are interleaved line by line, so their class tokens and then their merged ones follow it.
    """
    inputs, width = view.projector_inputs, tiles.ids.shape[1]
    in_grid = torch.zeros_like(roles.target) if inputs is None else inputs.tiles != OVERVIEW
    spans = tiles if inputs is None else Parts.of(2 * inputs.images + in_grid, view.visual)
    own = torch.arange(width, device=tiles.ids.device).expand_as(tiles.ids)
    leads, follows = roles.holds_class & ~in_grid, roles.target | (roles.holds_class & in_grid)
    anchors = torch.where(leads, spans.reduced(own, "amin"), torch.where(follows, spans.reduced(own, "amax"), own))
    return anchors, follows * (1 + tiles.ids + width * roles.target) - leads.long()


def _order(keys: Tensor) -> Tensor:
    return (keys.to(torch.uint8) if keys.dtype == torch.bool else keys).argsort(dim=1, stable=True)
