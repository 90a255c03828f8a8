"""Finding, from the pixels, which neighbouring patches can go through the tower as one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

ANCHOR_SHARE = 1 / 16  # of the positions; on SmolVLM, far fewer miss some attention sinks


def as_patches(pixels: Tensor, patch: int) -> Tensor:
    """(..., channels, height, width) as (..., rows, columns, channels, patch * patch), in float32."""
    return pixels.unfold(-2, patch, patch).unfold(-2, patch, patch).movedim(-5, -3).flatten(-2).float()


def find_anchors(positions: Tensor) -> Tensor:
    """From the position embeddings (side, side, hidden), mark those most unlike their neighbours: (side, side).

    A tower uses plain patches at these few places as attention sinks. If they are merged, every other patch changes.
    """
    positions = positions.float()
    above, below = _neighbours(positions, 0)
    low, high = above.minimum(below), above.maximum(below)
    low, middle, high = low.minimum(positions), positions.clamp(low, high), high.maximum(positions)
    low, high = low.maximum(torch.maximum(*_neighbours(low, 1))), high.minimum(torch.minimum(*_neighbours(high, 1)))
    usual = _median(low, _median(middle, *_neighbours(middle, 1)), high)  # of 3 x 3, much faster than by sorting
    oddness = (positions - usual).norm(dim=-1)
    best = oddness.flatten().argsort(descending=True, stable=True)[: int(ANCHOR_SHARE * oddness.numel())]
    return torch.zeros_like(oddness, dtype=torch.bool).flatten().index_fill(0, best, True).view_as(oddness)


def _neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The entries before and after each along `axis`, mirrored at the ends."""
    last = values.shape[axis] - 1
    steps = torch.arange(last + 1, device=values.device)
    return values.index_select(axis, (steps - 1).abs().clamp(max=last)), values.index_select(
        axis, (last - (steps + 1 - last).abs()).clamp(min=0)
    )


def _median(one: Tensor, two: Tensor, three: Tensor) -> Tensor:
    return one.clamp(two.minimum(three), two.maximum(three))


def find_leaders(patches: Tensor, anchors: Tensor, tolerance: float, spare_marks: bool = True) -> Tensor:
    """For each patch of each tile, the first of its group: (tiles, side * side), as an index into its own tile.

    Within a block of 2 x 2, a patch joins the first earlier leader that it is like. That holds for plain background,
    and for lines and edges that repeat. Anchors stay alone. With `spare_marks`, so do the neighbours of a patch that
    is like none of them: the tower reads a mark together with what lies around it.
    """
    tiles, side = patches.shape[:2]
    values, odd = patches.flatten(3), side % 2
    alone = anchors | _near_marks(values, tolerance) if spare_marks else anchors.expand(tiles, -1, -1)
    free = pad(~alone, (0, odd, 0, odd))
    values = pad(values, (0, 0, 0, odd, 0, odd))
    own = pad(torch.arange(side * side, device=patches.device).view(side, side), (0, odd, 0, odd))
    leaders = own.repeat(tiles, 1, 1)
    corners = [(slice(row, None, 2), slice(column, None, 2)) for row in (0, 1) for column in (0, 1)]
    for index, late in enumerate(corners):
        for early in reversed(corners[:index]):
            joins = _alike(values[:, *late], values[:, *early], tolerance) & free[:, *late] & free[:, *early]
            leaders[:, *late] = torch.where(joins & (leaders[:, *early] == own[early]), own[early], leaders[:, *late])
    return leaders[:, :side, :side].flatten(1)


def _alike(one: Tensor, other: Tensor, tolerance: float) -> Tensor:
    """Whether the root mean square of the difference is below `tolerance`."""
    return (one - other).norm(dim=-1) < tolerance * one.shape[-1] ** 0.5


def _near_marks(values: Tensor, tolerance: float) -> Tensor:
    """The patches that are like none of their four neighbours, and those neighbours: (tiles, side, side)."""
    down, right = (
        _alike(values[:, 1:], values[:, :-1], tolerance),
        _alike(values[:, :, 1:], values[:, :, :-1], tolerance),
    )
    marks = ~(pad(down, (0, 0, 0, 1)) | pad(down, (0, 0, 1, 0)) | pad(right, (0, 1)) | pad(right, (1, 0)))
    around = pad(marks, (1, 1, 1, 1))
    return marks | around[:, :-2, 1:-1] | around[:, 2:, 1:-1] | around[:, 1:-1, :-2] | around[:, 1:-1, 2:]
