"""Resolution and merged patches in the families without SmolVLM's tiles."""

import numpy as np
import pytest
import torch
from PIL import Image

from leanvlm.evaluation.drawing import panels
from leanvlm.models.families import FAMILIES
from leanvlm.models.qwen_vl.downscaling import downscaled
from leanvlm.models.vision import group_encoding
from leanvlm.processors.chat_inputs import chat_inputs
from tests.toy_families import TOYS, only_on
from tests.toys import assert_close, generate, step_logits, tokenizer

FAMILIES_WITH_PATCHES = "llava_next", "llava_onevision", "smallvlm", "megrezo"
on_each = only_on(*FAMILIES_WITH_PATCHES)
SAVINGS = {"detail_loss": 0.05, "merge_below": 0.1}


def waves(width, height, cycles=1.0):
    ys, xs = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    levels = [np.cos(2 * np.pi * cycles * own) for own in (xs, ys, xs - ys)]
    return Image.fromarray((127 + 100 * np.stack(levels, 2)).astype(np.uint8))


def speckles(width, height, plain_share=0.0):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    pixels[: int(plain_share * height)] = 255
    return Image.fromarray(pixels)


def inputs_for(toy, *images):
    processor = toy.processor(tokenizer(toy.image_token))
    processor.image_processor.scale_resolution = 24  # Megrez-O's
    if toy.family == "llava_onevision":
        processor.image_processor.image_mean = processor.image_processor.image_std = (0.5,) * 3
    return chat_inputs(processor, [([image] if image else [], "w20 w21") for image in images])


def with_tower(toy, method="none", **tower):
    return toy.lean({"method": method, "tower": tower})


@only_on(*FAMILIES_WITH_PATCHES, "llava", "qwen2_5_vl", "qwen3_vl")
def test_a_stored_auto_with_a_budget_stays_sparsevlm(toy):
    inputs = toy.inputs(toy.prompt())
    stored = {"method": "auto", "keep": None, "retained_tokens": 192, "tower": None}
    assert torch.equal(toy.lean(stored)(**inputs).logits, toy.lean({"method": "sparsevlm"})(**inputs).logits)


@on_each
def test_a_group_is_its_patches_starting_from_their_mean(toy, monkeypatch):
    """Equal patches stay equal through the stock layers, and draw as much attention as their group does."""
    toy, plans, encode = TOYS[toy.family](side=6, tower_spread=0.3), [], group_encoding.encode_groups
    inputs = inputs_for(toy, speckles(48, 40, 0.7))
    for module in ("llava.anyres_encoding", "smallvlm.modeling_smallvlm", "megrezo.megrezo_towers"):
        monkeypatch.setattr(
            f"leanvlm.models.{module}.encode_groups", lambda *given: plans.extend(given[2].numpy()) or encode(*given)
        )
    ours = with_tower(toy, merge_tiles_below=0.1)(**inputs, output_pruning=True)
    assert ours.pruning[0].tower_keep < 0.9

    def average(_, arguments):
        for states, plan in zip(arguments[0], plans, strict=True):
            for members in (np.flatnonzero(plan == name) for name in {*plan}):
                states[members] = states[members[:4]].mean(0)

    plain = toy.lean({"method": "none"})
    plain.model.vision_tower.encoder.layers[0].register_forward_pre_hook(average)
    assert_close(ours.logits, plain(**inputs).logits)


@only_on("llava_next", "llava_onevision")
def test_fewer_tiles_give_what_the_processor_gives_for_a_smaller_image(toy):
    model, large = toy.lean({"method": "downscale", "tiles": 2}), waves(24, 96)
    inputs = inputs_for(toy, large)
    encoder, settings = model.model, model.config.resolve_pruning().encoder
    (image,) = encoder.split_media(encoder.separate_media(inputs)[1]["image"])
    tiles, smaller = encoder.tile_pixels(image, settings).roll(1, 0), inputs_for(toy, large.resize((6, 24)))
    assert len(tiles) < len(inputs["pixel_values"][0])
    assert (tiles[1:] - smaller["pixel_values"][0, 1:]).abs().mean() < 0.03
    expected = generate(toy.stock(), {**smaller, "pixel_values": tiles[None]}, 3)
    assert_close(step_logits(generate(model, inputs, 3)), step_logits(expected))


@only_on("qwen2_5_vl", "qwen3_vl", "qwen3_5")
def test_downscale_on_qwen_gives_the_stock_result_for_a_smaller_image(toy, monkeypatch):
    monkeypatch.setattr("leanvlm.models.qwen_vl.downscaling.TILE_PIXELS", 16)
    model, large, small = toy.lean({"method": "downscale", "tiles": 1}), waves(16, 32), speckles(8, 8)
    inputs, smaller = (inputs_for(toy, one, small) for one in (large, large.resize((8, 16))))
    encoder, settings = model.model, model.config.resolve_pruning().encoder
    image, _ = encoder.split_media(encoder.separate_media(inputs)[1]["image"])
    pixels = downscaled(model.config.vision_config, image, 1).pixels
    assert (pixels - smaller["pixel_values"][: len(pixels)]).abs().mean() < 0.03
    assert encoder.tile_pixels(image, settings).shape[2:] == (16, 8)
    smaller["pixel_values"][: len(pixels)] = pixels
    assert_close(step_logits(generate(model, inputs, 3)), step_logits(generate(toy.stock(), smaller, 3)))


@on_each
def test_an_enlarged_image_gets_fewer_patches_and_a_sharp_one_keeps_all(toy):
    model, inputs = with_tower(toy, detail_loss=0.05), inputs_for(toy, waves(48, 48), speckles(48, 48))
    smooth, sharp = model(**inputs, output_pruning=True).pruning
    assert (smooth.tower_keep < 0.5, sharp.tower_keep) == (True, pytest.approx(1))


def test_a_smaller_smallvlm_image_gives_what_the_stock_modules_give_for_it():
    toy = TOYS["smallvlm"]()
    model, inputs = with_tower(toy, detail_loss=0.05), inputs_for(toy, waves(48, 36))
    (image,) = model.model.split_media(model.model.separate_media(inputs)[1]["image"])
    (pixels,) = model.model.tile_pixels(image, model.config.resolve_pruning().encoder)
    patches = pixels.unfold(1, 4, 4).unfold(2, 4, 4).permute(1, 2, 3, 4, 0).flatten(2)
    visual = inputs["input_ids"][0] == model.config.image_token_id
    ids = inputs["input_ids"][0, ~visual | (visual.cumsum(0) <= patches.shape[:2].numel())]
    smaller = toy.inputs(type(toy.prompt())(ids, (patches,)))
    assert len(ids) < len(visual)
    assert_close(step_logits(generate(model, inputs, 3)), step_logits(generate(toy.stock(), smaller, 3)))


@on_each
@pytest.mark.parametrize("method", ["none", "sparsevlm", "visionzip"])
def test_rows_give_what_they_give_alone(toy, method):
    model, images = with_tower(toy, method, **SAVINGS), (waves(48, 30), None, speckles(24, 90, 0.5))
    for image, logits in zip(images, step_logits(generate(model, inputs_for(toy, *images), 2)), strict=True):
        assert_close(logits, step_logits(generate(model, inputs_for(toy, image), 2))[0])


@on_each
def test_visionzip_sees_the_same_attention_with_lossless_savings(toy):
    inputs = toy.inputs(*toy.mixed_rows())
    assert_close(
        with_tower(toy, "visionzip", lossless=True)(**inputs).logits, toy.lean({"method": "visionzip"})(**inputs).logits
    )


@on_each
def test_gradients_reach_the_vision_encoder(toy):
    model = with_tower(toy, **SAVINGS).train()
    with torch.enable_grad():
        model(**inputs_for(toy, waves(48, 30))).logits.sum().backward()
    assert model.model.vision_tower.embeddings.patch_embedding.weight.grad.abs().sum() > 0


@only_on(
    *(family.name for family in FAMILIES if family.config.supports_token_maps and family.name in FAMILIES_WITH_PATCHES),
    "qwen3_vl",
)
@pytest.mark.parametrize("image", [waves(24, 96, 0.5), waves(48, 48, 3), speckles(48, 48, 0.7)])
def test_the_picture_shows_what_was_encoded(toy, image):
    model = with_tower(toy, **{"pixelprune": True} if toy.has_axes else SAVINGS)
    inputs = inputs_for(toy, image)
    (report,) = model(**inputs, output_pruning=True).pruning
    _, encoded = panels(model, inputs, model.config.pruning_settings(), report)
    assert not torch.isin(encoded.view.columns, report.skipped).any()
    assert len(encoded.view.tiles) == len(encoded.fates)


@on_each
def test_settings_that_the_encoder_cannot_follow_are_refused(toy):
    with pytest.raises(ValueError, match="cannot follow the tower setting scene_tiles"):
        with_tower(toy, scene_tiles=2)
    with pytest.raises(ValueError, match="Leave out skip_in_tower"):
        toy.lean({"method": "random", "skip_in_tower": True})
