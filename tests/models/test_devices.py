"""Outputs under a device map equal the plain run's. tests/test_gpu.py has the maps that need a GPU."""

import pytest
import torch

import leanvlm
from tests.device_maps import device_map
from tests.toy_families import TOYS
from tests.toys import assert_close, generate, step_logits, text

CUT = 2
SETTINGS = [{"pruning_loc": [CUT, 5]}, {"method": "visionzip"}, {"method": "none"}]


def assert_same_outputs(model, toy, inputs):
    plain = toy.lean()
    for pruning in SETTINGS:
        assert_close(*(step_logits(generate(one, inputs, 2, pruning=pruning)) for one in (model, plain)))
    assert_close(model(**inputs).logits, plain(**inputs, pruning=model.config.pruning).logits)


@pytest.mark.parametrize(
    "places",
    [("cpu", "disk", CUT), ("disk", "cpu", CUT - 1), ("disk", "disk", CUT)],
    ids=["offloaded after a pruning layer", "offloaded before one", "all offloaded"],
)
@pytest.mark.slow(cases=4)
def test_hand_written_maps(toy, checkpoint, places, tmp_path):
    model = leanvlm.load(checkpoint, device_map=device_map(toy.lean(), *places), offload_folder=tmp_path)
    on_disk = [layer.self_attn.q_proj.weight.is_meta for layer in model.get_decoder().layers]
    assert on_disk == [places[index > places[2]] == "disk" for index in range(toy.depth)]
    assert_same_outputs(model, toy, toy.inputs(*toy.mixed_rows()))


@pytest.mark.slow(cases=3)
def test_an_automatic_map_within_a_memory_limit(toy, checkpoint, tmp_path):
    size = sum(weight.nbytes for weight in toy.lean().parameters())
    model = leanvlm.load(checkpoint, device_map="auto", max_memory={"cpu": size * 2 // 3}, offload_folder=tmp_path)
    on_disk = [{weight.is_meta for weight in layer.parameters()} for layer in model.get_decoder().layers]
    assert {True} in on_disk and {False} in on_disk and {True, False} not in on_disk
    assert_same_outputs(model, toy, toy.inputs(*toy.mixed_rows()))


@pytest.mark.parametrize("family", ["llava_onevision", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_video_with_everything_offloaded(family, tmp_path):
    toy = TOYS[family]()
    places = {"model": "disk", "lm_head": "disk"}
    model = leanvlm.load(toy.save(tmp_path / "model"), device_map=places, offload_folder=tmp_path)
    assert all(weight.device == torch.device("meta") for weight in model.parameters())
    assert_same_outputs(model, toy, toy.inputs(text(2) + toy.video(0) + toy.prompt(), toy.prompt()))
