"""A grid chosen in the processor, against the stock processor at a smaller size and the model's own choice."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import leanvlm
from leanvlm.processors.chat_inputs import chat_inputs
from leanvlm.processors.chat_message import Medium, Message
from leanvlm.processors.grid_choice import GridSettings
from leanvlm.processors.processing_idefics3 import TiledProcessor, choosing_tiles
from tests.models.test_tower_savings import EDGE, QUESTION, TOY, at_edge, noise, page, requests, retile, tiles_and_grid
from tests.remote import run_without_leanvlm
from tests.toys import RETILED, assert_close, generate, step_logits, tokenizer

STOCK = TOY.processor(tokenizer())
AUTO = TOY.lean(RETILED).config.pruning_settings()


def two_tiles(tiles=2):
    return leanvlm.NoPruning(tower={"tiles": tiles, "in_processor": True})


def choosing(settings, **options):
    return choosing_tiles(STOCK, settings.tower, EDGE, **options)


def messages(images, question=QUESTION):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


@pytest.mark.parametrize("keeps_prompt", [False, True])
@pytest.mark.parametrize(("tiles", "size"), [(2, (30, 30)), (2, (200, 100)), (3, (70, 70)), (1, (50, 50))], ids=str)
def test_it_gives_the_stock_models_logits_for_a_smaller_size(tiles, size, keeps_prompt):
    asked, settings = [([noise(*size)], QUESTION)], two_tiles(tiles)
    inputs, smaller = (
        chat_inputs(one, asked) for one in (choosing(settings, keeps_prompt=keeps_prompt), at_edge(STOCK, tiles * EDGE))
    )
    assert torch.equal(inputs["pixel_values"], smaller["pixel_values"])
    assert torch.equal(inputs["input_ids"], (chat_inputs(STOCK, asked) if keeps_prompt else smaller)["input_ids"])
    assert_close(step_logits(generate(TOY.lean(settings), inputs)), step_logits(generate(TOY.stock(), smaller)))


@pytest.mark.parametrize(
    "image",
    [page(40, 30), page(34, 34), page(15, 40), noise(10, 16), noise(40, 30), noise(12, 9).convert("L")],
    ids=lambda image: f"{image.mode} {image.size}",
)
def test_it_chooses_as_the_model_does(image):
    expected = retile(*tiles_and_grid(STOCK, image), AUTO.tower)
    inputs = chat_inputs(choosing(AUTO), [([image], QUESTION)])
    assert inputs["tile_grids"][0, 0, :3].tolist() == [*expected.grid, expected.is_scene]
    assert (inputs["pixel_values"][0] - expected.tiles).abs().mean() < 0.03


def test_the_model_does_not_shrink_an_image_again():
    settings = leanvlm.NoPruning(tower={"tiles": 3, "detail_loss": 0.025, "in_processor": True})
    inputs = chat_inputs(choosing(settings), [([page(70, 70)], QUESTION)])
    blank = {**inputs, "pixel_values": torch.ones_like(inputs["pixel_values"])}  # on its own it would get 2 x 2
    assert TOY.lean(settings)(**blank, output_pruning=True).pruning[0].tokens_per_layer[-1] == 9 * 10


@pytest.mark.parametrize("keeps_prompt", [False, True])
def test_a_row_gives_what_it_gives_alone(keeps_prompt):
    """Some images are left to the model: a sharp page, and one with transparency."""
    rows = [*requests(), ([page(96, 96), noise(20, 20).convert("RGBA"), noise(20, 20)], QUESTION)]
    model, processor = TOY.lean(AUTO), choosing(AUTO, keeps_prompt=keeps_prompt)
    inputs = chat_inputs(processor, rows)
    assert inputs["tile_grids"][-1].any(1).tolist() == [False, False, True]
    alone = [step_logits(generate(model, chat_inputs(processor, [row]), 2)) for row in rows]
    assert_close(step_logits(generate(model, inputs, 2)), torch.cat(alone))


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (page(96, 96), {}),
        (np.array(noise(20, 20)), {}),
        (noise(20, 20), {"do_image_splitting": False}),
        (noise(20, 20), {"max_image_size": {"longest_edge": 2 * EDGE}}),
    ],
    ids=["sharp", "array", "unsplit", "other tiles"],
)
def test_where_it_chooses_nothing_its_outputs_are_the_stock_ones(image, options):
    ours, stock = (
        one(images=[image], text="<image>", return_tensors="pt", **options) for one in (choosing(AUTO), STOCK)
    )
    torch.testing.assert_close(dict(ours), dict(stock), atol=0, rtol=0)


@pytest.mark.parametrize("other", [{"method": "none"}, {"method": "downscale", "tiles": 3}])
def test_other_settings_warn_and_see_the_smaller_image(other):
    asked = [([noise(30, 30)], QUESTION)]
    with pytest.warns(UserWarning, match="processor.tower = None"):
        outputs = generate(TOY.lean(other), chat_inputs(choosing(two_tiles()), asked))
    assert_close(step_logits(outputs), step_logits(generate(TOY.stock(), chat_inputs(at_edge(STOCK, 2 * EDGE), asked))))


def test_grids_of_other_inputs_are_refused():
    wide, square = (chat_inputs(choosing(two_tiles()), [([noise(40, height)], QUESTION)]) for height in (20, 40))
    for inputs, other in ((wide, square), (square, wide)):
        with pytest.raises(ValueError, match="one call of the"):
            TOY.lean(two_tiles())(**{**inputs, "tile_grids": other["tile_grids"]})


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_the_engine_makes_fewer_tiles_and_reports_against_the_stock_prompt(cache_bytes):
    images, model = [noise(30, 30), noise(80, 40, 1)], TOY.lean(two_tiles())
    engine = leanvlm.Engine(model, processor=STOCK, max_new_tokens=4, cache_bytes=cache_bytes)
    assert (
        engine.inputs([[Message("user", [*(Medium("image", one) for one in images), QUESTION])]], engine.pruning)[
            "pixel_values"
        ].shape[1]
        == 5 + 3
    )
    for own in (images[:1], images):  # so that the first is cached
        reply = engine.answer(messages(own))
        expected = generate(TOY.stock(), chat_inputs(at_edge(STOCK, 2 * EDGE), [(own, QUESTION)]), 4).sequences
        assert list(reply.token_ids) == expected[0, -4:].tolist()
    in_model = engine.answer(messages(images), pruning={"method": "downscale"})
    assert reply.to_dict() | {"answer": ""} == in_model.to_dict() | {"answer": ""}


def test_it_can_be_pickled_and_leaves_the_stock_processor_alone():
    asked = [([noise(30, 30)], QUESTION)]
    copied = pickle.loads(pickle.dumps(choosing(two_tiles())))
    assert [chat_inputs(one, asked)["pixel_values"].shape[1] for one in (copied, STOCK)] == [5, 17]


REMOTE = """
import json, torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
model = AutoModelForImageTextToText.from_pretrained("converted", trust_remote_code=True)
processor = AutoProcessor.from_pretrained("converted", trust_remote_code=True)
inputs = processor(images=[Image.open("image.png")], text="<image> w20", return_tensors="pt")
logits = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]
processor.save_pretrained("again")
processor.tower = None
others = processor, AutoProcessor.from_pretrained("again", trust_remote_code=True)
tiles = [one(images=[Image.open("image.png")], text="<image>").pixel_values[0] for one in others]
print(json.dumps([inputs.pixel_values.shape[1], *map(len, tiles), logits.tolist()]))
"""


def test_a_converted_repository_ships_it(tmp_path):
    leanvlm.convert(TOY.save(tmp_path / "stock"), tmp_path / "converted", RETILED)
    (image := page(40, 30)).save(tmp_path / "image.png")
    *tiles, logits = json.loads(run_without_leanvlm(REMOTE, folder=tmp_path))
    assert tiles == [5, 13, 5]
    inputs = choosing(AUTO)(images=[image], text="<image> w20", return_tensors="pt")
    assert_close(torch.tensor(logits), TOY.lean(AUTO)(**inputs).logits[:, -1])


def test_it_keeps_choosing_beside_a_model_that_is_saved_again(tmp_path):
    TOY.lean(RETILED).save_pretrained(tmp_path)
    choosing(AUTO).save_pretrained(tmp_path)
    assert TiledProcessor.from_pretrained(tmp_path).tower == GridSettings(
        detail_loss=0.025, merge_scenes_below=0.2, scene_tiles=2
    )
    entry = json.loads((tmp_path / "processor_config.json").read_text())["auto_map"]["AutoProcessor"]
    assert entry == "processing_idefics3.TiledProcessor" and (tmp_path / "processing_idefics3.py").exists()


def test_settings_that_do_not_use_the_later_fields_are_stored_without_them():
    earlier = replace(AUTO.tower, scene_tiles=None, merge_tiles_below=0, in_processor=False)
    assert [*leanvlm.Auto(tower=earlier).to_dict()["tower"]] == [
        "tiles",
        "detail_loss",
        "merge_below",
        "merge_scenes_below",
    ]


@pytest.mark.parametrize("tower", [{"scene_tiles": 1}, {"in_processor": "yes"}], ids=str)
def test_bad_settings_are_refused(tower):
    with pytest.raises(ValueError, match=next(iter(tower))):
        leanvlm.NoPruning(tower=tower)
