"""From `TowerSettings` and the pixels, which patches a CLIP or SigLIP encoder computes."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from ...processors.grid_choice import Grid, edge_spectra, lost_detail
from ..batching import own_precision, send
from .frame_reuse import find_changed, find_returns
from .group_encoding import REUSED
from .marks import mark_contrast
from .patch_groups import as_patches, find_anchors, find_group_ids
from .retiling import resized
from .tower_settings import TowerSettings

SCALES = (2, 3, 4, 5, 6, 7)  # eighths
MARK_TOLERANCE = 0.03  # of a mark's contrast. A dot that only one of two patches has makes them differ by 0.06 of it


def plan_groups(patches: Tensor, anchors: Tensor | None, coarse: np.ndarray, settings: TowerSettings) -> Tensor:
    """The `group_ids` of `encode_groups`, for tiles `as_patches`. Without `anchors`, every patch is alone.

    `coarse` has a threshold for each tile that spares no neighbours. Where it is 0, `merge_below` applies.
    """
    if anchors is None or not (settings.merge_below or coarse.any()):
        return torch.arange(patches.shape[1:3].numel(), device=patches.device).expand(len(patches), -1)
    is_coarse = coarse[:, None, None] > 0
    thresholds = np.where(is_coarse, coarse[:, None, None], settings.merge_below).astype(np.float32)
    tolerance = send(thresholds, patches.device)
    if settings.keep_marks:
        contrast = mark_contrast(patches)
        tolerance = torch.where(contrast > 0, tolerance.minimum(MARK_TOLERANCE * contrast), tolerance)
    return find_group_ids(patches, anchors, tolerance, not is_coarse.all() and send(~is_coarse, patches.device))


def with_reuse(group_ids: Tensor, frames: Tensor, anchors: Tensor | None, settings: TowerSettings) -> Tensor:
    """Mark what one video's frames, `as_patches`, take from earlier ones."""
    if not settings.reuses or len(frames) == 1:
        return group_ids
    changed = find_changed(frames, settings.reuse_below, anchors, settings.keep_marks)
    group_ids = group_ids.where(changed.flatten(1), REUSED)
    for index, earlier in find_returns(frames, changed, settings.reuse_below, settings.keep_marks).items():
        group_ids[index] = REUSED - (index - 1 - earlier)
    return group_ids


def smaller_grids(grid: Grid) -> list[Grid]:
    """Grids of patches of about the same shape, from the smallest to `grid` itself. No two have equally many."""
    scaled = [(ceil(grid[0] * scale / 8), ceil(grid[1] * scale / 8)) for scale in SCALES]
    return [*dict.fromkeys([*scaled, grid])]


def fewest_patches(image: Tensor, patch: int, detail_loss: float) -> Grid:
    """For (channels, height, width), the first of `smaller_grids` that loses less than `detail_loss`."""
    *smaller, own = smaller_grids((image.shape[1] // patch, image.shape[2] // patch))
    if not detail_loss:
        return own
    spectra = spectra_on_host(image)
    return next((grid for grid in smaller if lost_detail(spectra, grid, patch) < detail_loss), own)


def with_fewest_patches(image: Tensor, patch: int, detail_loss: float) -> Tensor:
    """(channels, height, width), resized to `fewest_patches`."""
    rows, columns = fewest_patches(image, patch, detail_loss)
    if (rows * patch, columns * patch) == image.shape[1:]:
        return image
    with own_precision(image.device):
        return resized(image[None], rows * patch, columns * patch)[0].to(image.dtype)


def plan_image(image: Tensor, positions: Tensor, patch: int, settings: TowerSettings) -> Tensor:
    """`plan_groups` for an image of any size, from its position embeddings (patches, hidden). It has no overview."""
    patches = as_patches(image.detach()[None], patch)
    anchors = (
        find_anchors(positions.detach().view(*patches.shape[1:3], -1)).to(image.device) if settings.merges else None
    )
    return plan_groups(patches, anchors, np.array([settings.merge_tiles_below]), settings)


def spectra_on_host(image: Tensor) -> list[Tensor]:
    with own_precision(image.device):
        return [energy.cpu() for energy in edge_spectra(image.detach())]
