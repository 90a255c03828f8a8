import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanvlm.models.pruning.merging import cluster_means, density_peaks, distances
from tests.plain_sparsevlm import cluster


@given(st.integers(1, 60), st.integers(0, 1000))
def test_clusters_equal_the_plain_version(size, seed):
    points = torch.randn(size, 16, generator=torch.Generator().manual_seed(seed))
    count = size // 10 + 1
    centres, clusters = density_peaks(points, count)
    expected_centres, members = cluster(points, count)
    assert centres.tolist() == expected_centres
    torch.testing.assert_close(
        cluster_means(points, clusters, count), torch.stack([points[one].mean(0) for one in members])
    )


@pytest.mark.parametrize("count", [0, 1, 32, 33, 100])
def test_the_means_of_any_number_of_clusters(count):
    points = torch.randn(3, count, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        cluster_means(points.flatten(0, 1), torch.arange(count).repeat(3), count), points.mean(0)
    )


def test_equal_points_tie_by_index_and_no_cluster_is_empty():
    centres, clusters = density_peaks(torch.ones(25, 8), 3)
    assert centres.tolist() == [0, 1, 2]
    assert clusters.tolist() == [0, 1, 2] + [0] * 22


def test_large_states_do_not_flatten_the_densities():
    points = 18 * torch.randn(40, 16, generator=torch.Generator().manual_seed(0))  # exp(-distance²) is 0 in float32
    assert density_peaks(points, 5)[0].tolist() == cluster(points, 5)[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_distances_are_float32_and_survive_a_huge_shared_feature(dtype):
    points = torch.randn(30, 64, generator=torch.Generator().manual_seed(0))
    points[:, 0] = 30_000
    points = points.to(dtype)
    expected = (points.double()[:, None] - points.double()).norm(dim=-1) / 8
    torch.testing.assert_close(distances(points), expected.float())
