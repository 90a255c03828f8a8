"""`show` draws each token where its pixels lie."""

import numpy as np
import pytest
import torch

from leanvlm.evaluation.drawing import views
from leanvlm.models.vision.vision_encoder import NO_TOKEN
from leanvlm.processors.chat_inputs import chat_inputs
from tests.qwen_toys import page
from tests.toy_families import TOYS
from tests.toys import tokenizer


def view_of(toy, image):
    model, processor = toy.lean(), toy.processor(tokenizer(toy.image_token, video_token="<video>"))
    inputs = chat_inputs(processor, [([image], "w20")])
    (report,) = model(**inputs, output_pruning=True).pruning
    return views(model, inputs, model.config.pruning_settings(), report)[0], int(report.visual[0]), processor


def test_qwens_patches_join_into_the_image():
    view, first, processor = view_of(TOYS["qwen3_vl"](), page(24, 16))
    pixels = (
        np.asarray(page(24, 16)) / 255 - processor.image_processor.image_mean
    ) / processor.image_processor.image_std
    torch.testing.assert_close(view.tiles[0], torch.tensor(pixels).permute(2, 0, 1).float())
    assert torch.equal(view.columns - first, torch.arange(24).view(1, 4, 6))


@pytest.mark.parametrize("family", ["llava_next", "llava_onevision"])
def test_a_grids_padding_and_line_ends_have_no_cell(family):
    """2 x 2 tiles of 4 x 4 cells. The image fills the four middle lines, each of 8 tokens and one that ends it."""
    view, first, _ = view_of(TOYS[family](), page(48, 26))
    expected = torch.full((8, 8), NO_TOKEN)
    expected[2:6] = first + 16 + torch.arange(36).view(4, 9)[:, :8]
    assert view.columns[:4].tolist() == [expected[y : y + 4, x : x + 4].tolist() for y in (0, 4) for x in (0, 4)]
    assert torch.equal(view.columns[4] - first, torch.arange(16).view(4, 4))
