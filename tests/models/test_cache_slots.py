"""Decoding steps that write into spare slots, against transformers' layer, which concatenates."""

from copy import copy, deepcopy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicLayer

from leanvlm.models.decoder.pruned_cache import SPARE_SLOTS, LeanCacheLayer

ACTIONS = ["crop", "reorder", "copy", "deepcopy", "inference", "gradients"]


@pytest.fixture(autouse=True, scope="module")
def _slots_at_any_size():
    with mock.patch("leanvlm.models.decoder.pruned_cache.FEW_VALUES", 0):
        yield


@given(st.lists(st.sampled_from([1, 1, 5, SPARE_SLOTS - 1, SPARE_SLOTS, *ACTIONS]), max_size=25))
def test_the_layer_and_all_its_copies_hold_what_stock_layers_do(actions):
    pairs, random = [(LeanCacheLayer(), DynamicLayer())], torch.Generator().manual_seed(0)
    for turn, action in enumerate([40, *actions]):
        pair = pairs[turn % len(pairs)]
        states = torch.randn(2, 2, 3, action if isinstance(action, int) else 1, 4, generator=random)
        if action in ("copy", "deepcopy"):
            pairs.append(tuple(copy(layer) if action == "copy" else deepcopy(layer) for layer in pair))
            continue
        for layer in pair:
            if action == "crop":
                layer.crop(-1)
            elif action == "reorder":
                layer.reorder_cache(torch.tensor([1, 1]))
            else:
                with torch.inference_mode(action == "inference"), torch.set_grad_enabled(action == "gradients"):
                    layer.update(*states)
        for ours, stock in pairs:
            assert torch.equal(ours.keys, stock.keys)
            assert torch.equal(ours.values, stock.values)


def test_a_step_does_not_move_the_cache():
    layer, states = LeanCacheLayer(), torch.randn(2, 1, 3, 1, 4)
    starts = [layer.update(*states)[0] for _ in range(SPARE_SLOTS)]
    assert len({keys.data_ptr() for keys in starts[1:]}) == 1
