"""The encoder interface, and the feature cache on it."""

import pytest
import torch

from leanvlm.models.vision.feature_cache import FeatureCache
from leanvlm.models.vision.tower_settings import EncoderSettings, TowerSettings
from leanvlm.processors.chat_inputs import chat_inputs
from tests.qwen_toys import page
from tests.toy_families import TOYS
from tests.toys import assert_close, text, tokenizer

WITH_STATS = EncoderSettings(attention_stats=True)


def processed(toy, *rows):
    """The backbone, and the images of these rows as the family's own processor gives them."""
    encoder, processor = toy.lean().model, toy.processor(tokenizer(toy.image_token, video_token="<video>"))
    return encoder, encoder.separate_media(chat_inputs(processor, [(images, "w20") for images in rows]))[1]["image"]


def counted(encoder, monkeypatch):
    """The number of tokens of each call of the encoder."""
    calls, real = [], encoder.encode_batch

    def encode_batch(*args):
        output = real(*args)
        calls.append(len(output.per_token()["pooler_output"]))
        return output

    monkeypatch.setattr(encoder, "encode_batch", encode_batch)
    return calls


def test_images_one_by_one_give_the_batchs_features_and_lie_within_their_picture(toy):
    encoder, batch = processed(toy, [page(48, 26)], [], [page(20, 64, 1), page(30, 30, 2)])
    encoded = [encoder.encode(item, WITH_STATS) for item in encoder.split_media(batch)]
    whole = encoder.encode_batch(batch, WITH_STATS).per_token()
    assert_close(torch.cat([one.features for one in encoded]), whole["pooler_output"])
    assert_close(torch.cat([one.output.per_token()["attention_stats"] for one in encoded]), whole["attention_stats"])
    for one in encoded:
        assert (one.frames.tolist(), len(one.boxes), one.grid[0]) == ([0] * len(one.features), len(one.features), 1)
        boxes = one.boxes[~one.boxes.isnan().any(1)]
        assert (boxes[:, :2] < boxes[:, 2:]).all() and (boxes.min(), boxes.max()) == (0, 1)


@pytest.mark.parametrize(
    ("family", "grid", "boxes"),
    [
        ("llava", (1, 6, 6), {1: [1 / 6, 0, 2 / 6, 1 / 6], 35: [5 / 6, 5 / 6, 1, 1]}),
        ("qwen3_vl", (1, 4, 8), {9: [1 / 8, 1 / 4, 2 / 8, 2 / 4]}),
        # The overview's 16 tokens come first. Then come four lines of 8 tokens and a newline, in the grid's middle.
        ("llava_next", (1, 8, 8), {1: [0.25, 0, 0.5, 0.25], 16: [0, 2 / 8, 1 / 8, 3 / 8], 24: [torch.nan] * 4}),
        # 2 x 4 tiles of 3 x 3 tokens, tile by tile, and then the overview.
        (
            "idefics3",
            (1, 6, 12),
            {9: [3 / 12, 0, 4 / 12, 1 / 6], 36: [0, 3 / 6, 1 / 12, 4 / 6], 72: [0, 0, 1 / 3, 1 / 3]},
        ),
    ],
)
def test_boxes(family, grid, boxes):
    encoder, batch = processed(TOYS[family](), [page(48, 26) if family == "llava_next" else page(32, 16)])
    encoded = encoder.encode(*encoder.split_media(batch))
    assert encoded.grid == grid
    torch.testing.assert_close(encoded.boxes[[*boxes]], torch.tensor([*boxes.values()]), equal_nan=True)


def test_with_fewer_tiles_the_boxes_grow_and_skipped_tokens_have_none():
    encoder, batch = processed(TOYS["idefics3"](), [page(32, 16)])
    encoded = encoder.encode(*encoder.split_media(batch), EncoderSettings(TowerSettings(tiles=2)))
    assert encoded.grid == (1, 3, 6)
    assert encoded.boxes.isnan().any(1).tolist() == [False] * 18 + [True] * 54 + [False] * 9
    torch.testing.assert_close(encoded.boxes[9], torch.tensor([3 / 6, 0, 4 / 6, 1 / 3]))


@pytest.mark.parametrize(
    ("family", "grid"), [("llava_onevision", (8, 2, 2)), ("qwen2_5_vl", (5, 2, 3)), ("qwen3_vl", (5, 2, 3))]
)
def test_videos(family, grid):
    toy = TOYS[family]()
    encoder, per_frame = toy.lean().model, grid[1] * grid[2]
    batch = encoder.separate_media(toy.inputs(text(2) + toy.video(0) + text(1), toy.video(1) + text(3)))[1]["video"]
    first, second = map(encoder.encode, encoder.split_media(batch))
    for name, values in encoder.encode_batch(batch, EncoderSettings()).per_token().items():
        assert_close(torch.cat([one.output.per_token()[name] for one in (first, second)]), values)
    assert second.grid == grid
    assert second.frames[: grid[0] * per_frame].tolist() == [index // per_frame for index in range(grid[0] * per_frame)]
    assert torch.equal(second.boxes[:per_frame], second.boxes[per_frame : 2 * per_frame])


def test_the_cache_encodes_only_what_is_new_whatever_its_neighbours(toy, monkeypatch):
    old, other, new = page(48, 26), page(20, 64, 1), page(30, 30, 2)
    (encoder, first), (_, second) = processed(toy, [old], [other]), processed(toy, [new], [old], [new])
    expected = encoder.encode_batch(second, WITH_STATS).per_token()
    tokens = len(encoder.encode_batch(processed(toy, [new])[1], WITH_STATS).per_token()["pooler_output"])
    cache, calls = FeatureCache(), counted(encoder, monkeypatch)
    cache.encode(encoder, first, WITH_STATS)
    assert len(calls) == 1
    assert_close(cache.encode(encoder, second, WITH_STATS).per_token(), expected)
    assert sum(calls[1:]) == tokens


def test_settings_are_part_of_the_key(monkeypatch):
    encoder, batch = processed(TOYS["idefics3"](), [page(32, 16)])
    cache, calls, ran = FeatureCache(), counted(encoder, monkeypatch), []
    fewer = EncoderSettings(TowerSettings(tiles=2))
    for settings in (EncoderSettings(), WITH_STATS, EncoderSettings(), fewer, WITH_STATS, fewer):
        calls.clear()
        assert ("shown" in cache.encode(encoder, batch, settings)) == (settings is fewer)
        ran.append(len(calls))
    assert ran == [1, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(("room", "ran"), [(2.5, [1, 1, 0, 1, 0, 1]), (0.5, [1] * 6), (0, [1] * 6)])
def test_the_least_recently_used_go_first(room, ran, monkeypatch):
    toy, size = TOYS["llava"](), 36 * 32 * 4
    encoder, cache = toy.lean().model, FeatureCache(int(room * size))
    calls = counted(encoder, monkeypatch)
    for seed, runs in zip((0, 1, 0, 2, 0, 1), ran, strict=True):
        calls.clear()
        cache.encode(encoder, processed(toy, [page(24, 24, seed)])[1], EncoderSettings())
        assert len(calls) == runs
    assert cache.nbytes == int(room) * size
