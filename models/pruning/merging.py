"""Merging tokens into a few, by density peaks (Du et al. 2016, as SparseVLM uses them)."""

import torch
from torch import Tensor

from .scoring import ranking

CLUSTERS_AT_ONCE = 32  # keeps the memory of `cluster_means` in step with the number of points


def distances(points: Tensor) -> Tensor:
    """Euclidean distances over the square root of the width, (n, n) in float32, exactly symmetric."""
    centred = points.float() - points.float().mean(0)  # a shared offset would cost the subtraction below its digits
    products = centred @ centred.T
    norms = products.diagonal()
    squared = (norms[:, None] + norms) - (products + products.T)
    return (squared.clamp(min=0) / points.shape[1]).sqrt()


def density_peaks(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find `count` centres, best first, and for each point the number of its cluster.

    Densities stay in log space: on real hidden states `exp(-distance ** 2)` underflows and would make them all equal.
    Of two equally dense points, the earlier counts as denser.
    """
    distance = distances(points)
    log_density = -distance.topk(count, largest=False).values.square().mean(1)
    rank = ranking(log_density).argsort()
    to_denser = torch.where(rank < rank[:, None], distance, distance.max()).amin(1)
    centres = ranking(log_density + to_denser.log())[:count]
    nearest = distance[:, centres].argmin(1)
    return centres, nearest.index_copy(0, centres, torch.arange(count, device=points.device))


def cluster_means(points: Tensor, clusters: Tensor, count: int) -> Tensor:
    """The mean of each cluster, (count, hidden). By a matrix product: scattered sums vary between GPU runs."""
    means, exact = [], points.float()
    for numbers in torch.arange(count, device=points.device).split(CLUSTERS_AT_ONCE):
        members = (clusters == numbers[:, None]).float()
        means.append((members / members.sum(1, keepdim=True) @ exact).to(points.dtype))
    return torch.cat(means)
