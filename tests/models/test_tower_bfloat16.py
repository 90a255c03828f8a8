"""The kernels that groups of patches use on a CPU in bfloat16. The truth is float32, or the stock encoder."""

import pytest
import torch

from tests.toys import Idefics3Toy

PATCHES = 144


@pytest.mark.parametrize("groups", [3, 32, 33, PATCHES])
def test_features_and_gradients_are_near_those_of_float32(groups):
    tower = Idefics3Toy(tower_spread=0.2).lean().model.vision_model
    random = torch.Generator().manual_seed(0)
    tiles, group_ids = torch.randn(2, 3, 24, 24, generator=random), (torch.arange(PATCHES) % groups).expand(2, -1)
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        pixels = tiles.to(dtype, copy=True).requires_grad_()
        with torch.enable_grad():
            features = tower.to(dtype).run_groups(pixels, group_ids).last
            results.append((features, *torch.autograd.grad(features[..., 0].sum(), pixels)))
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_without_groups_the_encoder_equals_the_stock_one():
    toy, tiles = Idefics3Toy(tower_spread=0.2), torch.randn(2, 3, 24, 24, dtype=torch.bfloat16)
    ours, stock = (model.model.vision_model.bfloat16()(tiles).last_hidden_state for model in (toy.lean(), toy.stock()))
    assert torch.equal(ours, stock)
