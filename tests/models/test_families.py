"""What only some families have: video, three axes, grids of any shape, and other language models."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from packaging.version import Version
from torch.nn.functional import avg_pool2d
from transformers import StaticCache

from tests.plain_sparsevlm import Turn, plain_logits, turn_of
from tests.qwen_toys import page
from tests.toy_families import TOYS
from tests.toys import IMAGE, VIDEO, LlavaToy, Sample, assert_close, generate, step_logits, text, tokenizer


@pytest.fixture(params=["llava_onevision", "qwen2_5_vl", "qwen3_vl"])
def watcher(request):
    return TOYS[request.param]()


@pytest.fixture(params=["qwen2_5_vl", "qwen3_vl"])
def qwen(request):
    return TOYS[request.param]()


def skip_older_video_positions(toy):
    if toy.family in ("qwen2_vl", "qwen2_5_vl") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("the stock model lets the text after a long video overlap its frames' positions")


def rows_with_video(toy):
    both = text(2, 1) + toy.video(1) + text(2, 2) + toy.image(3) + text(1, 3) + toy.video(2) + text(6, 4)
    return [text(3) + toy.video(0) + text(5, 5), toy.prompt(), both, text(4)]


def test_unpruned_video_equals_stock(watcher, side):
    skip_older_video_positions(watcher)
    inputs = watcher.inputs(*rows_with_video(watcher), side=side)
    model, stock = watcher.lean({"method": "none"}), watcher.stock()
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert torch.equal(step_logits(generate(model, inputs)), step_logits(generate(stock, inputs)))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_the_relatives_place_video_as_their_stock_classes_do(family):
    test_unpruned_video_equals_stock(TOYS[family](), "left")


def test_router_logits_are_refused():
    toy = TOYS["qwen3_vl_moe"](depth=2)
    with pytest.raises(ValueError, match="no router logits"):
        toy.lean()(**toy.inputs(toy.prompt()), output_router_logits=True)


def test_internvls_attention_stats_follow_its_tokens():
    toy = TOYS["internvl"]()
    inputs, stock = toy.inputs(toy.prompt()), toy.stock("eager")
    seen = stock.model.vision_tower(inputs["pixel_values"], output_attentions=True).attentions[-1][:, :, 0, 1:].mean(1)
    expected = stock.model.pixel_shuffle(seen.view(4, 6, 6, 1)).mean(-1).flatten()
    attention_stats = toy.lean({"method": "visionzip"})(**inputs).image_outputs.attention_stats
    torch.testing.assert_close(torch.cat(attention_stats)[:, 0], expected)


def test_pruned_video_equals_the_plain_version_in_any_batch(watcher, side):
    skip_older_video_positions(watcher)
    model, rows = watcher.lean({"keep": 0.45}), rows_with_video(watcher)[:3]
    outputs = generate(model, watcher.inputs(*rows, side=side), output_pruning=True)
    for row, sequence, logits, report in zip(
        rows, outputs.sequences, step_logits(outputs), outputs.pruning, strict=True
    ):
        whole = watcher.inputs(row + Sample(sequence[-5:-1]))
        assert_close(logits, plain_logits(watcher.stock("eager"), whole, [turn_of(model, row)])[-5:])
        assert len(report.visual) == ((row.ids == IMAGE) | (row.ids == VIDEO)).sum()


@pytest.mark.parametrize("method", ["sparsevlm", "visionzip"])
def test_beams_take_their_videos_along(watcher, method):
    model, rows, beams = (
        watcher.lean({"method": method}),
        rows_with_video(watcher),
        {"num_beams": 2, "output_scores": True},
    )
    alone = [generate(model, watcher.inputs(row), **beams).sequences_scores for row in rows]
    assert_close(generate(model, watcher.inputs(*rows), **beams).sequences_scores, torch.cat(alone))


def test_media_encoded_ahead_give_the_same(watcher):
    model, inputs = watcher.lean(), watcher.inputs(*rows_with_video(watcher))
    rest, media = model.model.separate_media(inputs)
    encoded = model.model.encode_media(rest, media, model.config.pruning_settings())
    assert (rest.keys(), encoded.keys()) == ({"input_ids", "attention_mask"}, {"image", "video"})
    assert_close(step_logits(generate(model, rest, mm_encoder_outputs=encoded)), step_logits(generate(model, inputs)))


def test_video_tokens_must_match_the_videos(watcher):
    with pytest.raises(ValueError, match=r"Video tokens and videos do not match.*give no features"):
        watcher.lean()(**watcher.inputs(watcher.prompt() + Sample(watcher.video(0).ids) + text(3)))


def test_onevisions_video_cues_are_pooled_like_its_features():
    toy = TOYS["llava_onevision"](tower_spread=0.5)
    inputs, model = toy.inputs(text(2) + toy.video(0) + text(3)), toy.lean({"method": "visionzip"})
    seen = toy.stock("eager").model.get_video_features(inputs["pixel_values_videos"], output_attentions=True)
    expected = avg_pool2d(seen.attentions[-1].mean((1, 2)).view(8, 4, 4), 2).flatten()
    (attention_stats,) = model(**inputs).video_outputs.attention_stats
    torch.testing.assert_close(attention_stats[:, 0], torch.cat([expected, torch.zeros(1)]))


def test_qwens_cues_are_each_frames_own(qwen):
    """tests/models/test_chunked.py checks one image's attention_stats against the tower's attention."""
    model, video = qwen.lean({"method": "visionzip"}), qwen.video(0)
    frames = [Sample(torch.tensor([IMAGE] * 6 + [11]), (frame[None],)) for frame in video.videos[0]]
    alone = [model(**qwen.inputs(frame + text(2))).image_outputs.attention_stats[0] for frame in frames]
    torch.testing.assert_close(model(**qwen.inputs(video + text(2))).video_outputs.attention_stats, alone)


@pytest.mark.parametrize("given", ["nothing", "the count", "three axes", "four axes"])
@pytest.mark.parametrize("pruning", [{}, {"method": "none"}], ids=["pruned", "unpruned"])
def test_every_form_of_positions(qwen, given, pruning):
    model, stock, sample = qwen.lean(pruning), qwen.stock("eager"), qwen.prompt(2)
    whole = qwen.inputs(sample + text(3))
    axes, count = stock.model.get_rope_index(**whole)[0], torch.arange(len(sample) + 3)[None]
    forms = {"nothing": None, "the count": count, "three axes": axes, "four axes": torch.cat([count[None], axes])}
    first, second = (None, None) if forms[given] is None else forms[given].split([len(sample), 3], dim=-1)
    cache = model(**qwen.inputs(sample), position_ids=first).cache
    model(**qwen.inputs(qwen.prompt(3)))  # the stock model would now go on from this call's positions
    expected = plain_logits(stock, whole, [Turn(0, len(sample), {}) if pruning else turn_of(model, sample)])[-3:]
    for positions in (second, None):
        assert_close(model(text(3).ids[None], position_ids=positions, cache=copy.deepcopy(cache)).logits[0], expected)


def test_what_leaves_qwens_positions_unknown_is_refused(qwen):
    model, inputs = qwen.lean({"method": "none"}), qwen.inputs(qwen.prompt())
    without_grid = qwen.encoded(model, inputs) | {"image_grid_thw": None}
    with pytest.raises(ValueError, match="Pass image_grid_thw"):
        model(**without_grid)
    with pytest.raises(ValueError, match="need the processor's image_grid_thw"):
        model(**inputs | {"image_grid_thw": None})
    cache = model(**inputs, cache=StaticCache(model.config, 99)).cache
    with pytest.raises(ValueError, match="StaticCache does not record"):
        model(text(2).ids[None], cache=cache)
    with pytest.raises(ValueError, match="StaticCache does not record"):
        generate(model, qwen.inputs(Sample(qwen.prompt().ids) + text(2)), cache=cache)


def test_qwen_refuses_packed_rows(qwen):
    inputs = qwen.inputs(qwen.prompt())
    positions = (torch.arange(inputs["input_ids"].shape[1]) % 30).expand(4, 1, -1)
    with pytest.raises(ValueError, match="start again within a row"):
        qwen.lean()(**inputs, position_ids=positions)


@pytest.mark.parametrize("family", ["llava_next", "llava_onevision"])
@pytest.mark.parametrize("method", ["sparsevlm", "visionzip"])
def test_grids_of_any_shape_from_the_processor(family, method):
    toy = TOYS[family]()
    processor, model = toy.processor(tokenizer(video_token="<video>")), toy.lean({"method": method})
    images = [[page(50, 40)], [page(20, 90, 1), page(47, 11, 2)], [page(60, 14, 3)]]
    texts = ["w10 " + "<image> " * len(own) + "w11 w12 w13" for own in images]
    inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
    assert torch.equal(model(**inputs, pruning={"method": "none"}).logits, toy.stock()(**inputs).logits)
    for logits, own, words in zip(model(**inputs).logits, images, texts, strict=True):
        alone = model(**processor(text=words, images=[own], return_tensors="pt")).logits[0]
        assert_close(logits[-len(alone) :], alone)


class MistralLlava(LlavaToy):
    language_model = "mistral"


class Qwen2Llava(LlavaToy):
    language_model = "qwen2"


@pytest.mark.parametrize("kind", [MistralLlava, Qwen2Llava])
def test_llava_with_another_language_model(kind):
    toy = replace(kind(), depth=6)
    model, stock, sample = toy.lean(), toy.stock("eager"), toy.prompt()
    assert isinstance(model.get_decoder(), type(stock.get_decoder()))
    outputs = generate(model, toy.inputs(sample))
    whole = toy.inputs(Sample(outputs.sequences[0, :-1], sample.tiles))
    assert_close(step_logits(outputs)[0], plain_logits(stock, whole, [turn_of(model, sample)])[-5:])


def test_beyond_a_sliding_window_only_the_unpruned_model_runs():
    toy = MistralLlava()
    model, stock, inputs = toy.lean(), toy.stock(), toy.inputs(toy.prompt())
    model.config.text_config.sliding_window = stock.config.text_config.sliding_window = 46
    assert_close(model(**inputs).logits, toy.lean()(**inputs).logits)
    with pytest.raises(ValueError, match="window of 46 tokens, and the sequence has 47"):
        generate(model, inputs)
    assert torch.equal(step_logits(generate(model, inputs, pruning={"keep": 1})), step_logits(generate(stock, inputs)))
