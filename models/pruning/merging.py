"""Merging tokens into a few, by density peaks (Du et al. 2016, as SparseVLM uses them)."""

import numpy as np
import torch
from torch import Tensor

from ..batching import Ragged, chunk_size

CLUSTERS_AT_ONCE = 32  # at least; more only while they fit a chunk, so that memory grows in step with the points


def distances(points: Tensor) -> Tensor:
    """Euclidean distances over the square root of the width, (n, n) in float32, exactly symmetric."""
    return _distances(points[None], _all_of(points))[0]


def density_peaks(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find `count` centres, best first, and for each point the number of its cluster."""
    centres, clusters = batch_density_peaks(points[None], _all_of(points), np.array([count]))
    return centres.row(0), clusters.row(0)


def cluster_means(points: Tensor, clusters: Tensor, count: int) -> Tensor:
    """The mean of each cluster, (count, hidden)."""
    return batch_cluster_means(points[None], Ragged.from_rows([clusters]), count)[0]


def _all_of(points: Tensor) -> Ragged:
    return Ragged.from_rows([torch.arange(len(points), device=points.device)])


def _distances(points: Tensor, members: Ragged) -> Tensor:
    """A shared offset would cost the subtraction its digits, so each row is centred. Padding lies at that centre."""
    points = members.masked(points.float(), 0)
    centred = members.masked(points - (points.sum(1) / members.divisor)[:, None], 0)
    products = centred.bmm(centred.mT)
    norms = products.diagonal(dim1=1, dim2=2)
    squared = (norms[:, :, None] + norms[:, None]) - (products + products.mT)
    return (squared.clamp(min=0) / points.shape[2]).sqrt()


def batch_density_peaks(points: Tensor, members: Ragged, counts: np.ndarray) -> tuple[Ragged, Ragged]:
    """`density_peaks` of each row of `points` (batch, members, hidden).

    Densities stay in log space: on real hidden states `exp(-distance ** 2)` underflows and would make them all equal.
    Of two equally dense points, the earlier counts as denser.
    """
    distance, nearest = _distances(points, members), members.span(0, counts)
    closest = members.masked(distance, torch.inf, dim=2).topk(int(counts.max()), largest=False).values
    log_density = -nearest.masked(closest, 0, dim=2).square().sum(2) / nearest.divisor
    rank = members.ranking(log_density).values.argsort()
    to_denser = torch.where(rank[:, None] < rank[:, :, None], distance, distance.amax((1, 2), keepdim=True)).amin(2)
    centres = nearest.with_values(members.ranking(log_density + to_denser.log()).values[:, : counts.max()])
    to_centres = distance.gather(2, centres.values[:, None].expand(-1, distance.shape[1], -1))
    return centres, members.with_values(nearest_centre(to_centres, centres))


def nearest_centre(to_centres: Tensor, centres: Ragged) -> Tensor:
    """From the distances (batch, points, centres), each point's cluster. A centre joins itself."""
    return centres.masked(to_centres.scatter(1, centres.values[:, None], -torch.inf), torch.inf, dim=2).argmin(2)


def batch_cluster_means(points: Tensor, clusters: Ragged, count: int) -> Tensor:
    """(batch, count, hidden), with zeros for empty clusters. By a matrix product: scattered sums vary on a GPU."""
    means, exact, own = [], points.float(), clusters.masked(clusters.values, -1)[:, None]
    parts = [torch.arange(count, device=points.device)[:, None]]
    if not torch.compiler.is_compiling():  # a loop would need a graph for each number of turns
        parts = [*parts[0].split(max(CLUSTERS_AT_ONCE, chunk_size(points.device, 32 * own.numel())))]
    for numbers in parts:
        members = (own == numbers).float()
        means.append((members / members.sum(2, keepdim=True).clamp(min=1)).bmm(exact).to(points.dtype))
    return means[0] if len(means) == 1 else torch.cat(means, dim=1)
