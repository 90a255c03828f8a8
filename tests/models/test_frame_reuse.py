"""Reuse across a video's frames, against the stock layers run on every patch, with the unchanged ones put back."""

import pytest
import torch

from leanvlm.models.families import FAMILIES
from leanvlm.models.vision.feature_cache import FeatureCache
from leanvlm.models.vision.frame_reuse import find_changed
from leanvlm.models.vision.patch_groups import as_patches, find_anchors
from tests.toy_families import TOYS, noise, only_on
from tests.toys import IMAGE, SEPARATOR, Sample, assert_close, generate, step_logits, text

QWEN = [family.name for family in FAMILIES if family.config.uses_mrope]
on_video = only_on("smolvlm", "llava_onevision", *QWEN)
SETTINGS = {"method": "none", "tower": {"reuse_below": 0.1}}


def changed_places(frames, tolerance=0.1, anchors=None):
    return [own.nonzero().tolist() for own in find_changed(frames, tolerance, anchors)[1:]]


def test_a_changed_patch_is_computed_with_its_neighbours_and_the_anchors():
    frames, anchors = torch.zeros(3, 4, 4, 2), torch.zeros(4, 4, dtype=torch.bool)
    frames[2, 0, 1], anchors[3, 3] = 1, True
    assert changed_places(frames, anchors=anchors) == [[], [[0, 0], [0, 1], [0, 2], [1, 1], [3, 3]]]


def test_a_slow_change_adds_up_and_a_cut_is_computed_whole():
    frames = torch.zeros(5, 4, 4, 1)
    frames[:, 0, 0, 0], frames[4, 1:3] = 0.04 * torch.arange(5), 1
    assert [*map(len, changed_places(frames))] == [0, 0, 3, 16]
    assert [*map(len, changed_places(frames[:4]))] == [0, 0, 16]  # as on slides, half of the frames repeat
    assert [*map(len, changed_places(frames[[0, 0, 1, 1]], 0))] == [0, 16, 0]


def clip(toy, seed=0):
    """The toy's own video with its first frame throughout, and then two local changes and a cut."""
    if toy.family == "smolvlm":
        ids, frames = torch.tensor([SEPARATOR, *[IMAGE] * 9, SEPARATOR, 20] * 5), noise(5, 3, 24, 24, seed=seed)
    else:
        ids, (frames,) = toy.video(seed).ids, toy.video(seed).videos
    frames[1:4] = frames[0]
    frames[2:4].view(2, -1)[:, :2] += 9
    frames[3].view(-1)[-2:] += 9
    return Sample(ids, tuple(frames)) if toy.family == "smolvlm" else Sample(ids, videos=(frames,))


def stock_with_stored_states(toy, inputs, changed):
    """`changed` is (frames, patches). Before and after each layer, the other patches take the frame before's states."""
    stock = toy.stock()
    layers = [one for one in stock.modules() if type(one).__name__.endswith(("EncoderLayer", "VisionBlock"))]

    def restore(states):
        frames = states.view(*changed.shape, -1)
        for index in range(1, len(frames)):
            frames[index, ~changed[index]] = frames[index - 1, ~changed[index]]

    for layer in layers:
        layer.register_forward_pre_hook(lambda _, arguments: restore(arguments[0]))
        layer.register_forward_hook(lambda _, __, output: restore(output))
    return stock(**inputs).logits


def changed_patches(toy, sample):
    if toy.has_axes:
        return find_changed(sample.videos[0].view(5, 2, 3, -1), 0.1).flatten(1).repeat_interleave(4, 1)
    frames = sample.videos[0] if sample.videos else torch.stack(sample.tiles)
    (table,) = (one for name, one in toy.stock().named_parameters() if "position_embedding" in name)
    patches = as_patches(frames, toy.config().vision_config.patch_size).flatten(3)
    return find_changed(patches, 0.1, find_anchors(table.view(*patches.shape[1:3], -1))).flatten(1)


@on_video
def test_frames_see_the_stored_keys_and_values(toy):
    toy = TOYS[toy.family](tower_spread=0.3)
    inputs, changed = toy.inputs(text(2) + clip(toy) + text(3)), changed_patches(toy, clip(toy))
    assert [(bool(own.any()), bool(own.all())) for own in changed[1:4]] == [(False, False), *[(True, False)] * 2]
    output = toy.lean(SETTINGS)(**inputs, output_pruning=True)
    assert_close(output.logits, stock_with_stored_states(toy, inputs, changed))
    assert not torch.allclose(output.logits, toy.stock()(**inputs).logits, atol=1e-3)
    assert output.pruning[0].tower_keep == pytest.approx(float(changed.float().mean()), abs=0.02)


@on_video
def test_lossless_skips_a_repeated_frame_and_equals_the_stock_model(toy):
    inputs = toy.inputs(text(2) + clip(toy) + text(3))
    output = toy.lean({"method": "none", "tower": {"lossless": True}})(**inputs, output_pruning=True)
    assert_close(output.logits, toy.stock()(**inputs).logits)
    assert output.pruning[0].tower_keep < 0.9


@only_on("smolvlm", "llava_onevision")
def test_a_slide_that_comes_back_is_not_computed_again(toy):
    toy, frames = TOYS[toy.family](tower_spread=0.3), noise(3, 3, 24, 24, seed=1)[[0, 0, 1, 1, 0, 0, 2, 2]]
    ids = torch.tensor([SEPARATOR, *[IMAGE] * 9, SEPARATOR, 20] * 8)
    video = Sample(ids, tuple(frames)) if toy.family == "smolvlm" else Sample(toy.video(0).ids, videos=(frames,))
    inputs = toy.inputs(video + text(3))
    output = toy.lean(SETTINGS)(**inputs, output_pruning=True)
    assert_close(output.logits, toy.stock()(**inputs).logits)
    assert output.pruning[0].tower_keep == pytest.approx(3 / 8, abs=0.02)


@on_video
@pytest.mark.parametrize("method", ["none", "visionzip"])
def test_no_row_reuses_anothers_frames(toy, method, side):
    model, rows = toy.lean(SETTINGS | {"method": method}), [clip(toy) + text(2), text(4), clip(toy, 1) + text(5)]
    if toy.family == "smolvlm":
        rows[2] = Sample(rows[2].ids, (rows[0].tiles[-1] + 0.05, *rows[2].tiles[1:]))
    for row, logits in zip(rows, step_logits(generate(model, toy.inputs(*rows, side=side), 2)), strict=True):
        assert_close(logits, step_logits(generate(model, toy.inputs(row), 2))[0])


def test_the_feature_cache_keeps_a_videos_frames_together():
    toy = TOYS["smolvlm"](tower_spread=0.3)
    backbone, cache = toy.lean().model, FeatureCache()
    settings, video = backbone.config.resolve_pruning(SETTINGS).encoder, clip(toy)
    for sample in (video, Sample(video.ids[24:], video.tiles[2:]), video):
        media = backbone.separate_media(toy.inputs(sample))[1]["image"]
        cached, fresh = cache.encode(backbone, media, settings), backbone.encode_batch(media, settings)
        assert_close(cached.per_token(), fresh.per_token())
