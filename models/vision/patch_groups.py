"""Finding, from the pixels, which neighbouring patches can be encoded as one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

ANCHOR_SHARE = 1 / 16  # of the positions; on SmolVLM, far fewer miss some attention sinks


def as_patches(pixels: Tensor, patch: int) -> Tensor:
    """(..., channels, height, width) as (..., rows, columns, channels, patch * patch), in float32."""
    return pixels.unfold(-2, patch, patch).unfold(-2, patch, patch).movedim(-5, -3).flatten(-2).float()


def find_anchors(positions: Tensor) -> Tensor:
    """From the position embeddings (rows, columns, hidden), mark those most unlike their neighbours.

    The encoder uses plain patches at these positions as attention sinks. Merging them changes every other patch.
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
    before, after = (steps - 1).abs().clamp(max=last), (last - (steps + 1 - last).abs()).clamp(min=0)
    return values.index_select(axis, before), values.index_select(axis, after)


def _median(one: Tensor, two: Tensor, three: Tensor) -> Tensor:
    return one.clamp(two.minimum(three), two.maximum(three))


def find_group_ids(
    patches: Tensor, anchors: Tensor, tolerance: float | Tensor, spare_marks: bool | Tensor = True
) -> Tensor:
    """For each patch of each tile, the first of its group: (tiles, rows * columns), as an index into its own tile.

    Within a block of 2 x 2, a patch joins the first earlier leader that it is like. That holds for plain background,
    and for lines and edges that repeat. Anchors stay alone. With `spare_marks`, so do the neighbours of a patch that
    is like none of them: the encoder needs a glyph's surroundings to recognise it. Both settings may differ by tile,
    as tensors (tiles, 1, 1), and `tolerance` also by patch. Of two patches' tolerances, the smaller holds.
    """
    tiles, rows, columns = patches.shape[:3]
    values, to_even = patches.flatten(3), (0, columns % 2, 0, rows % 2)
    limit = tolerance * values.shape[-1] ** 0.5  # on the norm of a difference, and so on its root mean square
    limit = limit + values.new_zeros(tiles, rows, columns)
    limits = _corners(pad(limit, to_even))
    alone = anchors.expand_as(limit) if spare_marks is False else anchors | _near_marks(values, limit) & spare_marks
    free = _corners(pad(~alone, to_even))
    pixels = _corners(pad(values, (0, 0, *to_even)) if any(to_even) else values)
    own = _corners(pad(torch.arange(rows * columns, device=patches.device).view(1, rows, columns), to_even))
    group_ids = [corner.expand(tiles, -1, -1) for corner in own]
    for late in range(1, 4):
        for early in reversed(range(late)):
            joins = _alike(pixels[late], pixels[early], limits[late], limits[early]) & free[late] & free[early]
            group_ids[late] = own[early].where(joins & (group_ids[early] == own[early]), group_ids[late])
    by_block = torch.stack(group_ids, dim=3).unflatten(3, (2, 2))
    return by_block.transpose(2, 3).reshape(tiles, rows + rows % 2, -1)[:, :rows, :columns].flatten(1)


def _corners(values: Tensor) -> list[Tensor]:
    """Of (tiles, rows, columns, ...), the four patches of each block of 2 x 2, in reading order."""
    halves = values.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).unbind(2)
    return [corner for half in halves for corner in half.unbind(3)]


def _alike(one: Tensor, other: Tensor, limit: Tensor, other_limit: Tensor) -> Tensor:
    return (one - other).norm(dim=-1) < limit.minimum(other_limit)


def _near_marks(values: Tensor, limit: Tensor) -> Tensor:
    """The patches that are like none of their four neighbours, and those neighbours: (tiles, rows, columns)."""
    down = _alike(values[:, 1:], values[:, :-1], limit[:, 1:], limit[:, :-1])
    right = _alike(values[:, :, 1:], values[:, :, :-1], limit[:, :, 1:], limit[:, :, :-1])
    marks = ~(pad(down, (0, 0, 0, 1)) | pad(down, (0, 0, 1, 0)) | pad(right, (0, 1)) | pad(right, (1, 0)))
    return with_neighbours(marks)


def with_neighbours(marks: Tensor) -> Tensor:
    """Also mark the four neighbours of each marked patch, in (tiles, rows, columns)."""
    around = pad(marks, (1, 1, 1, 1))
    return marks | around[:, :-2, 1:-1] | around[:, 2:, 1:-1] | around[:, 1:-1, :-2] | around[:, 1:-1, 2:]
