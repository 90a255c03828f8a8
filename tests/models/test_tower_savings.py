"""Fewer tiles and merged patches, against the stock model, the stock processor and plain versions."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoProcessor, DynamicCache

import leanvlm
from leanvlm.models.idefics3.tile_layout import read_layouts
from leanvlm.models.vision.patch_groups import as_patches, find_anchors, find_group_ids
from leanvlm.models.vision.retiling import lanczos_resize, retile_images
from leanvlm.processors.chat_inputs import chat_inputs
from tests.remote import run_without_leanvlm
from tests.toys import IMAGE, MERGED, RETILED, Idefics3Toy, LlavaToy, assert_close, generate, step_logits, tokenizer

TOY = Idefics3Toy(tower_spread=0.2)
EDGE, SIDE = 24, 12  # of a tile, in pixels and in patches
QUESTION = "w20 w21 w22"
RECIPES = [
    RETILED,
    RETILED | {"keep": 0.5, "renumber_positions": True},
    {"method": "visionzip", "tower": {"tiles": 2, "merge_below": 0.05}},
    {"method": "random", "skip_in_tower": True, "tower": {"tiles": 3}},
]


@pytest.fixture(scope="module")
def processor():
    return TOY.processor(tokenizer())


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def page(width, height, seed=0):
    image = Image.new("RGB", (width, height), "white")
    image.paste(noise(width // 4, height // 4, seed), (width // 8, height // 8))
    return image


def retile(tiles, grid, settings):
    return retile_images([tiles], [grid], settings)[0]


def requests():
    return [
        ([page(40, 30)], QUESTION),
        ([], "w30 w31"),
        ([noise(10, 16), page(96, 50, 1), noise(30, 60)], "w40"),
        ([noise(16, 16, 2)], "w50 w51 w52 w53"),
    ]


def at_edge(processor, edge):
    smaller = copy.deepcopy(processor)
    smaller.image_processor.size = {"longest_edge": edge}
    return smaller


def tiles_and_grid(processor, image):
    made = processor.image_processor([[image]], return_tensors="pt", return_row_col_info=True)
    return made["pixel_values"][0], (int(made["rows"][0][0]), int(made["cols"][0][0]))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99)), min_size=1, max_size=3), st.booleans())
def test_the_layout_is_the_processors(processor, sizes, split):
    processor = processor if split else at_edge(processor, EDGE)
    images = [noise(*size) for size in sizes]
    ids = chat_inputs(processor, [(images, QUESTION)])["input_ids"][0]
    assert [one.grid for one in read_layouts(ids[None], ids[None] == IMAGE, 9)[0]] == [
        tiles_and_grid(processor, one)[1] for one in images
    ]


@pytest.mark.parametrize("tiles", [1, 2])
@pytest.mark.parametrize("sizes", [[(20, 14)], [(7, 20)], [(20, 2), (20, 20)]], ids=str)
def test_fewer_tiles_equal_the_stock_model_on_a_smaller_prompt(processor, tiles, sizes):
    """The prompt is the one that the processor writes for a smaller size, and the pixels are close to its own."""
    images, stock = [noise(*size).resize((4 * size[0], 4 * size[1]), Image.BICUBIC) for size in sizes], TOY.stock()
    inputs, smaller = (chat_inputs(one, [(images, QUESTION)]) for one in (processor, at_edge(processor, tiles * EDGE)))
    ours = torch.cat([retile(*tiles_and_grid(processor, one), leanvlm.TowerSettings(tiles=tiles))[0] for one in images])
    assert (ours - smaller["pixel_values"][0]).abs().mean() < 0.1
    outputs = generate(TOY.lean({"method": "downscale", "tiles": tiles}), inputs, output_pruning=True)
    expected = generate(stock, {**smaller, "pixel_values": ours[None]})
    assert_close(step_logits(outputs), step_logits(expected))
    assert [layer.keys.shape for layer in outputs.cache.layers[1:]] == [
        layer.keys.shape for layer in expected.cache.layers[1:]
    ]
    report = outputs.pruning[0]
    assert report.tokens_per_layer == [9 * len(ours)] * TOY.depth
    assert report.tower_keep == pytest.approx(len(ours) / inputs["pixel_values"].shape[1])


def test_a_later_turn_continues_from_the_smaller_prompt(processor):
    model, smaller = TOY.lean({"method": "downscale", "tiles": 1}), at_edge(processor, EDGE)

    def two_turns(model, processor):
        first, second = (chat_inputs(processor, [([noise(96, 96, seed)], QUESTION)]) for seed in (1, 2))
        cache = DynamicCache()
        one = generate(model, first, 3, cache=cache)
        ids = torch.cat([one.sequences, second["input_ids"]], dim=1)
        two = generate(model, {**second, "input_ids": ids, "attention_mask": torch.ones_like(ids)}, 3, cache=cache)
        cache.crop(-1)
        return step_logits(two), model(two.sequences[:, -2:], cache=cache).logits

    assert_close(two_turns(model, processor), two_turns(TOY.stock(), smaller))


def test_a_crop_to_before_the_image_forgets_the_skipped_tokens(processor):
    model, inputs = TOY.lean({"method": "downscale", "tiles": 1}), chat_inputs(processor, [([noise(9, 9)], QUESTION)])
    cache = model(**inputs).cache
    with pytest.raises(ValueError, match="cuts through images"):
        copy.deepcopy(cache).crop(-100)
    cache.crop(1 - inputs["input_ids"].shape[1])
    ids = torch.tensor([[10, 20, 21]])
    assert_close(model(ids[:, 1:], cache=cache, position_ids=torch.tensor([[1, 2]])).logits, model(ids).logits[:, 1:])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_rows_give_what_they_give_alone(processor, side, recipe):
    model, alone = TOY.lean(recipe), [chat_inputs(processor, [request]) for request in requests()]
    texts = [f"w10 {'<image> ' * len(images)}{question} w11" for images, question in requests()]
    inputs = processor(
        [images for images, _ in requests()], texts, padding=True, padding_side=side, return_tensors="pt"
    )
    outputs = generate(model, inputs, 3, output_pruning=True)
    assert_close(step_logits(outputs), torch.cat([step_logits(generate(model, row, 3)) for row in alone]))
    assert all(row.tower_keep < 0.8 and len(row.skipped) for row in outputs.pruning if len(row.visual))


@pytest.mark.parametrize("recipe", [MERGED, *RECIPES[:3]], ids=str)
def test_every_way_of_calling_agrees(processor, recipe):
    model, inputs = TOY.lean(recipe), chat_inputs(processor, requests())
    expected = step_logits(generate(model, inputs, 3))
    assert_close(step_logits(generate(model, inputs, 3, use_cache=False)), expected)
    assert_close(step_logits(generate(model, inputs, 3, num_beams=2))[::2, 0], expected[:, 0])
    outputs = model(**inputs, output_hidden_states=True)
    assert_close(outputs.logits[:, -1], expected[:, 0])
    assert {states.shape[:2] for states in outputs.hidden_states} == {inputs["input_ids"].shape}
    embedded = {**inputs, "inputs_embeds": model.get_input_embeddings()(inputs.pop("input_ids"))}
    del embedded["input_ids"]
    assert_close(step_logits(generate(model, embedded, 3)), expected)


def test_drafted_tokens_change_nothing(processor):
    model, inputs = (
        TOY.lean(RETILED),
        chat_inputs(processor, [([page(40, 30)], f"{QUESTION} w11 {QUESTION}")]),
    )
    drafted = generate(model, inputs, 12, prompt_lookup_num_tokens=3)
    assert_close(step_logits(drafted), step_logits(generate(model, inputs, 12)))


@torch.enable_grad()
def test_gradients_reach_the_tower_with_and_without_checkpointing(processor):
    inputs, gradients = chat_inputs(processor, requests()[:1]), []
    labels = inputs["input_ids"].masked_fill(torch.arange(inputs["input_ids"].shape[1]).flip(0) > 1, -100)
    for checkpointing in (False, True):
        model = TOY.lean(RETILED).train()
        if checkpointing:
            model.activation_checkpointing_enable()
        model(**inputs, labels=labels).loss.backward()
        gradients.append(model.model.vision_model.embeddings.patch_embedding.weight.grad)
    assert gradients[0].abs().sum() > 0
    assert_close(*gradients)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_groups_equal_the_stock_tower_on_copies_of_their_means(processor, attention):
    tower, stock = TOY.lean(attention=attention).model.vision_model, TOY.stock().model.vision_model
    tiles = tiles_and_grid(processor, page(96, 48))[0]
    group_ids = find_group_ids(as_patches(tiles, 2), tower.anchors(tiles.device), 0.05)
    states = stock.embeddings(tiles, torch.ones(len(tiles), SIDE, SIDE, dtype=torch.bool))
    together = (group_ids[:, :, None] == group_ids[:, None]).float()
    expected = stock.post_layernorm(stock.encoder(together @ states / together.sum(2, keepdim=True))[0])
    grouped = tower.run_groups(tiles, group_ids)
    assert_close(grouped.last, expected)
    assert_close(grouped.work, 1 / together.sum(2))
    assert grouped.work.mean() < 0.6


def test_random_choice_runs_the_tower_on_the_kept_cells_only(processor):
    model, stock = TOY.lean({"method": "random", "skip_in_tower": True}), TOY.stock().model
    inputs = chat_inputs(at_edge(processor, EDGE), [([noise(24, 24)], QUESTION)])
    outputs = model(**inputs, output_pruning=True)
    report = outputs.pruning[0]
    kept = torch.isin(report.visual, report.stages[0].kept)
    assert torch.equal(report.patch_work, kept[:, None].expand(9, 16).float())
    tower, patches = stock.vision_model, kept.view(3, 3).repeat_interleave(4, 0).repeat_interleave(4, 1).flatten()
    states = tower.embeddings(inputs["pixel_values"][0], torch.ones(1, SIDE, SIDE, dtype=torch.bool))
    states[:, patches] = tower.post_layernorm(tower.encoder(states[:, patches])[0])
    assert_close(outputs.image_outputs.pooler_output[0][kept], stock.connector(states.contiguous())[0, kept])


def test_random_choice_may_leave_whole_tiles_out(processor):
    model, inputs = (
        TOY.lean({"method": "random", "keep": 0.01, "skip_in_tower": True}),
        chat_inputs(processor, requests()),
    )
    outputs = generate(model, inputs, 2, output_pruning=True)
    assert step_logits(outputs).isfinite().all()
    assert outputs.pruning[0].tower_keep == pytest.approx(1 / len(outputs.pruning[0].visual))


@settings(max_examples=30)
@given(st.integers(1, 7), st.integers(0, 999), st.booleans())
def test_groups_follow_the_plain_rule(side, seed, spare):
    random = torch.Generator().manual_seed(seed)
    shades, anchors = (torch.rand(side, side, generator=random) < share for share in (0.15, 0.1))
    places = list(product(range(side), repeat=2))

    def around(row, column):
        return [place for place in places if abs(place[0] - row) + abs(place[1] - column) == 1]

    marks = [place for place in places if spare and all(shades[other] != shades[place] for other in around(*place))]
    alone = {*marks, *(other for mark in marks for other in around(*mark)), *(one for one in places if anchors[one])}
    keys = [one if one in alone else (one[0] // 2, one[1] // 2, bool(shades[one])) for one in places]
    group_ids = find_group_ids(shades.float()[None, :, :, None, None].expand(1, -1, -1, 3, 4), anchors, 0.05, spare)
    assert group_ids[0].tolist() == [keys.index(key) for key in keys]


def test_anchors_are_farthest_from_the_median_around_them():
    positions = torch.randn(8, 8, 5, generator=torch.Generator().manual_seed(0))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(positions, [(1, 1), (1, 1), (0, 0)], "reflect"), (3, 3), (0, 1)
    )
    oddness = np.linalg.norm(positions.numpy() - np.median(windows, (3, 4)), axis=2).flatten()
    assert find_anchors(positions).flatten().nonzero()[:, 0].tolist() == sorted(np.argsort(-oddness)[:4])


@pytest.mark.parametrize(
    ("image", "grid"),
    [
        (noise(18, 18), (2, 2)),
        (page(18, 18), (2, 2)),
        (noise(40, 40), (2, 2)),
        (noise(60, 30), (2, 3)),
        (noise(40, 64), (3, 2)),
        (noise(96, 96), (4, 4)),
        (Image.new("RGB", (96, 96), "white"), (2, 2)),
    ],
    ids=["small scene", "small page", "half", "three quarters", "narrower", "not enlarged", "blank"],
)
def test_retiling_takes_the_fewest_tiles_that_hold_the_pixels(processor, image, grid):
    recipe = replace(TOY.lean(RETILED).config.pruning_settings().tower, scene_tiles=None)
    assert retile(*tiles_and_grid(processor, image), recipe).grid == grid


def test_retiling_limits_the_tiles_of_a_sharp_scene_and_not_of_a_sharp_page(processor):
    recipe = TOY.lean(RETILED).config.pruning_settings().tower
    found = [retile(*tiles_and_grid(processor, image), recipe)[1:] for image in (noise(96, 96), page(96, 96))]
    assert found == [((2, 2), True), ((4, 4), False)]


def test_tiles_merge_without_regard_for_marks_and_the_overview_does_not(processor):
    inputs, anchors = chat_inputs(processor, [([page(96, 96)], QUESTION)]), TOY.lean().model.vision_model.anchors("cpu")
    model = TOY.lean({"method": "none", "tower": {"merge_below": 0.04, "merge_tiles_below": 0.3}})
    patches = as_patches(inputs["pixel_values"][0], EDGE // SIDE)
    groups = [*find_group_ids(patches[:-1], anchors, 0.3, False), *find_group_ids(patches[-1:], anchors, 0.04, True)]
    expected = sum(len(tile.unique()) for tile in groups) / (17 * SIDE**2)
    assert model(**inputs, output_pruning=True).pruning[0].tower_keep == pytest.approx(expected)


def test_only_scenes_are_merged_coarsely(processor):
    model = TOY.lean({"method": "none", "tower": {"tiles": 2, "merge_scenes_below": 1}})
    inputs = chat_inputs(processor, [([image], QUESTION) for image in (noise(18, 18), page(18, 18), noise(40, 40))])
    scene, *others = (row.tower_keep for row in model(**inputs, output_pruning=True).pruning)
    assert 2 / 17 < scene < 2.5 / 17  # a quarter of four tiles, their anchors, and all of the overview
    assert others == pytest.approx([5 / 17] * 2)


@pytest.mark.parametrize("size", [(1, 1), (5000, 10), (10, 5000)], ids=str)
@pytest.mark.parametrize("colour", ["white", "black"])
@pytest.mark.parametrize("recipe", [MERGED, RETILED], ids=["merged", "retiled"])
def test_odd_images_get_an_answer(processor, size, colour, recipe):
    inputs = chat_inputs(processor, [([Image.new("RGB", size, colour)], QUESTION)])
    assert step_logits(generate(TOY.lean(recipe), inputs)).isfinite().all()


@pytest.mark.parametrize("values", [{"method": "downscale"}, {"tower": {"tiles": 2}}, RECIPES[3]], ids=str)
def test_a_tower_without_tiles_refuses(values):
    with pytest.raises(ValueError, match="sees each image whole"):
        LlavaToy().lean(values)


def test_what_cannot_save_says_so(processor):
    model, inputs = TOY.lean(RETILED), chat_inputs(processor, requests()[:1])
    ids, pixels = inputs["input_ids"], inputs["pixel_values"]
    with pytest.warns(UserWarning, match="encoded in full"):
        model(ids, mm_encoder_outputs={"image": model.get_image_features(pixels)})
    with pytest.warns(UserWarning, match="cannot be joined"):
        model(ids[ids != 7][None][:, :-5], pixel_values=pixels)
    with pytest.raises(ValueError, match="encoded with tower savings"):
        model(ids, mm_encoder_outputs={"image": model(**inputs).image_outputs}, pruning={"method": "none"})
    with pytest.raises(ValueError, match="do not match"):
        model(ids, pixel_values=pixels[:, 1:])


@pytest.mark.parametrize("kind", ["smaller tiles", "larger tiles", "hidden pixels"])
def test_input_that_allows_no_savings_is_stock_under_auto_and_refused_otherwise(processor, kind):
    other, edge = copy.deepcopy(processor), {"smaller tiles": 16, "larger tiles": 32, "hidden pixels": EDGE}[kind]
    other.image_processor.max_image_size, other.image_seq_len = {"longest_edge": edge}, (edge // 8) ** 2
    other.image_processor.size = {"longest_edge": 2 * edge}
    inputs = chat_inputs(other, requests())
    if kind == "hidden pixels":
        inputs["pixel_attention_mask"][..., EDGE // 2 :] = 0
    with pytest.warns(UserWarning, match="encoded in full. Tower savings need whole tiles"):
        outputs = generate(TOY.lean(RETILED), inputs, 2, output_pruning=True, num_beams=2)
    assert_close(step_logits(outputs), step_logits(generate(TOY.stock(), inputs, 2, num_beams=2)))
    assert {(row.keep, row.tower_keep) for row in outputs.pruning} == {(1, 1)}
    with pytest.raises(ValueError, match="whole tiles"):
        TOY.lean({"method": "downscale"})(**inputs)


def test_pixels_that_the_processor_left_as_bytes(processor):
    inputs = processor([page(90, 70)], "<image> w11", do_rescale=False, do_normalize=False, return_tensors="pt")
    assert inputs["pixel_values"].dtype == torch.uint8
    model = TOY.lean(RETILED)
    assert_close(model(**inputs).logits, model(**{**inputs, "pixel_values": inputs["pixel_values"].float()}).logits)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 70), min_size=4, max_size=4))
def test_resizing_is_pillows_lanczos(sizes):
    planes = torch.rand(2, *sizes[:2], generator=torch.Generator().manual_seed(0))
    expected = [Image.fromarray(plane.numpy()).resize(sizes[:1:-1], Image.LANCZOS) for plane in planes]
    torch.testing.assert_close(lanczos_resize(planes, *sizes[2:]), torch.from_numpy(np.stack(expected)))


@pytest.mark.slow
def test_a_repository_stores_the_recipe_and_runs_it_offloaded_and_without_leanvlm(tmp_path, with_evidence):
    out = leanvlm.convert(TOY.save(tmp_path / "stock"), tmp_path / "out")
    model, inputs = leanvlm.load(out), chat_inputs(AutoProcessor.from_pretrained(out), requests())
    assert model.config.pruning["method"] == "auto"
    assert model.config.pruning["tower"]["keep_marks"]
    expected = step_logits(generate(model, inputs))
    places = {"model.vision_model": "disk", "model.connector": "disk", "model.text_model": "cpu", "lm_head": "cpu"}
    offloaded = leanvlm.load(out, device_map=places, offload_folder=tmp_path / "disk")
    assert_close(step_logits(generate(offloaded, inputs)), expected)
    torch.save(dict(inputs), tmp_path / "inputs.pt")
    script = """
import torch, transformers
model = transformers.AutoModelForImageTextToText.from_pretrained("out", trust_remote_code=True)
outputs = model.generate(**torch.load("inputs.pt"), max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
torch.save(torch.stack(outputs.logits, 1), "logits.pt")
"""
    run_without_leanvlm(script, folder=tmp_path)
    assert_close(torch.load(tmp_path / "logits.pt"), expected)
