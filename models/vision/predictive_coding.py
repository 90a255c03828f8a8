"""PixelPrune's choice of cells (Wang et al., arXiv 2604.00886). A cell is the square of pixels of one token.

Each cell is predicted by the one to its left. If that equals the one above it, an edge runs between the two columns,
and the cell above predicts instead. A cell that equals its prediction is left out.
"""

import torch
from torch import Tensor


@torch.no_grad()
def find_unpredicted(cells: Tensor, tolerance: float = 0.0) -> Tensor:
    """From an image's (rows, columns, values), the cells that stay: (rows, columns)."""
    if tolerance:
        return _unpredicted_within(cells.float(), tolerance)
    as_left, as_above = (torch.zeros_like(cells[..., 0], dtype=torch.bool) for _ in range(2))
    as_left[:, 1:], as_above[1:] = (cells[:, 1:] == cells[:, :-1]).all(2), (cells[1:] == cells[:-1]).all(2)
    from_above = torch.ones_like(as_left)
    from_above[:, 1:] = as_above[:, :-1]
    from_above[1:, 1:] &= ~as_left[:-1, 1:]
    return ~torch.where(from_above, as_above, as_left)


def _unpredicted_within(cells: Tensor, tolerance: float) -> Tensor:
    """Cells are compared with what a decoder would rebuild, so that errors do not add up along a gradient.

    A cell depends only on earlier antidiagonals, so each of those is one step.
    """
    rows, columns = cells.shape[:2]
    rebuilt, stays = cells.clone(), torch.ones_like(cells[..., 0], dtype=torch.bool)

    def alike(one: Tensor, other: Tensor) -> Tensor:
        return (one - other).abs().amax(1) <= tolerance

    for step in range(1, rows + columns - 1):
        row = torch.arange(max(0, step - columns + 1), min(rows, step + 1), device=cells.device)
        column = step - row
        left, above, corner = rebuilt[row, column - 1], rebuilt[row - 1, column], rebuilt[row - 1, column - 1]
        from_above = (column == 0) | (row > 0) & alike(corner, left) & ~alike(corner, above)
        own, predicted = cells[row, column], above.where(from_above[:, None], left)
        stays[row, column] = is_new = ~alike(own, predicted)
        rebuilt[row, column] = own.where(is_new[:, None], predicted)
    return stays
