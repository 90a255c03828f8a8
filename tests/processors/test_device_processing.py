"""Pixels that are made on an accelerator equal the stock processor's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from leanvlm import Engine
from leanvlm.processors.device_processing import on_device
from leanvlm.processors.resampling import FILTERS, resampled
from tests.device_maps import dispatched
from tests.simulated_devices import FIRST, simulation
from tests.toolkit.requesting import asking
from tests.toy_families import only_on
from tests.toys import tokenizer

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


def noise(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


@settings(max_examples=60)
@given(SIZES, SIZES, st.sampled_from([*FILTERS]))
def test_resizing_equals_pillows(before, after, resample):
    image = noise(*before)
    ours = resampled(torch.from_numpy(np.array(image)).permute(2, 0, 1), *after, resample)
    assert np.array_equal(ours.permute(1, 2, 0), image.resize(after[::-1], resample))


@pytest.mark.parametrize("toy", ["llava", "idefics3", "qwen3_vl"], indirect=True)
def test_the_processors_outputs_are_equal(toy):
    stock = toy.processor(tokenizer(toy.image_token))
    images, texts = [[noise(37, 90), noise(5, 8).convert("L")], [noise(200, 61)]], [toy.image_token * n for n in (2, 1)]
    expected = stock(images=images, text=texts, padding=True, return_tensors="pt")
    with simulation():
        ours = on_device(stock, torch.device(FIRST))(images=images, text=texts, padding=True, return_tensors="pt")
        assert str(ours["pixel_values"].device) == FIRST
        torch.testing.assert_close({name: one.cpu() for name, one in ours.items()}, dict(expected))


@only_on("llava", "idefics3")
def test_an_engine_on_an_accelerator_reads_ahead_and_answers_alike(toy):
    processor, requests = toy.processor(tokenizer()), [asking(seed) for seed in range(3)]
    expected = Engine(toy.lean(), processor=processor).answer_batch(requests, max_new_tokens=2)
    with simulation():
        engine = Engine(dispatched(toy.lean(), {"": FIRST}), processor=processor)
        replies = engine.answer_batch(requests, max_new_tokens=2)
    assert [one.token_ids for one in replies] == [one.token_ids for one in expected]
