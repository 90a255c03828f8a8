"""The retrieval model against its stock backbones."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision

import leanvlm
from tests.qwen_toys import BACKBONES, IMAGE, model_and_stock, page
from tests.toys import assert_close

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_retrieval.py"
PRUNINGS = [
    *({"method": method, "keep": 0.4} for method in ("divprune", "visionzip", "random")),
    {"skip_blank": True},
    {"method": "visionzip", "keep": 0.5, "skip_blank": True},
]


def letter(background="white"):
    """9 rows of 8 tokens. The first band has 2 tokens of print, the second nothing, the third a solid bar of 8."""
    image = Image.new("RGB", (64, 72), background)
    image.paste(page(16, 8), (8, 8))
    ImageDraw.Draw(image).rectangle((0, 56, 63, 63), "red")
    return image


PAGES = [page(64, 96), page(48, 16, 1), letter()]


@pytest.fixture(scope="module", params=BACKBONES)
def pair(request):
    return model_and_stock(request.param)


def stock_states(stock, inputs, **changes):
    return stock(**{key: value for key, value in inputs.items() if "chunk" not in key} | changes).last_hidden_state


@pytest.mark.parametrize("kind", BACKBONES)
@pytest.mark.parametrize(("attention", "is_causal"), [("eager", False), ("sdpa", False), ("sdpa", True)])
def test_unpruned_states_equal_the_stock_backbones_and_bands_are_their_means(kind, attention, is_causal):
    model, stock = model_and_stock(kind, attention, is_causal)
    inputs = model.prepare_images(PAGES)
    outputs, expected, real = model(**inputs), stock_states(stock, inputs), inputs["attention_mask"].bool()
    assert model.language_model.config._attn_implementation == model.visual.config._attn_implementation == attention
    assert_close(outputs.last_hidden_state[real], expected[real])
    for vectors, states, spans in zip(outputs.embeddings, expected, inputs["chunk_token_spans"], strict=True):
        means = torch.stack([states[start:end].mean(0) if end else torch.zeros(32) for start, end in spans])
        assert_close(vectors, means @ model.contextual_projection.weight.T)
    assert torch.equal(outputs.chunk_mask, inputs["chunk_mask"])


def test_halves_matter_and_the_first_band_sees_the_last(pair):
    model, inputs = pair[0], pair[0].prepare_images(letter())
    first = model(**inputs).embeddings[0, 0]
    features = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    features.pooler_output[0][-8:] += 1  # in the last band, after the tower
    for changes in ({"position_ids": inputs["position_ids"].floor()}, {"image_outputs": features}):
        assert not torch.allclose(model(**{**inputs, **changes}).embeddings[0, 0], first, atol=1e-4)


@pytest.mark.parametrize("pruning", [None, *PRUNINGS], ids=str)
def test_a_padded_row_equals_the_row_alone(pair, pruning):
    together = pair[0].encode_images(PAGES, int8=False, pruning=pruning)
    assert [len(vectors) for vectors in together] == [3, 2, 3]
    assert_close(together, pair[0].encode_images(PAGES, batch_size=1, int8=False, pruning=pruning))


@pytest.mark.parametrize("pruning", [PRUNINGS[0], PRUNINGS[2], PRUNINGS[3]], ids=str)
def test_pruned_states_equal_the_stock_backbones_on_what_is_left(pair, pruning):
    (model, stock), inputs = pair, pair[0].prepare_images(letter())
    outputs = model(**inputs, pruning=pruning)
    columns, seen = outputs.columns[0], stock.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    kept = torch.isin((inputs["input_ids"][0] == IMAGE).nonzero()[:, 0], columns)
    seen.pooler_output = [seen.pooler_output[0][kept]]
    if seen.get("deepstack_features"):
        seen.deepstack_features = [[layer[0][kept]] for layer in seen.deepstack_features]
    left = {key: inputs[key][..., columns] for key in ("input_ids", "attention_mask", "position_ids")}
    expected = stock_states(stock, left, mm_encoder_outputs={"image": seen})
    assert_close(outputs.last_hidden_state, expected)
    means = torch.stack([expected[0, start:end].mean(0) for start, end in outputs.chunk_token_spans[0]])
    assert_close(outputs.embeddings[0], model.contextual_projection(means))


@pytest.mark.parametrize("method", ["divprune", "visionzip", "random"])
@pytest.mark.parametrize(("keep", "sizes"), [(0.5, [[16] * 3, [3, 3, 0]]), (0.001, [[1] * 3, [1, 1, 0]])])
def test_every_band_keeps_a_token_and_spans_follow(pair, method, keep, sizes):
    inputs = pair[0].prepare_images(PAGES[:2])
    outputs = pair[0](**inputs, pruning={"method": method, "keep": keep})
    assert outputs.chunk_token_spans.diff()[..., 0].tolist() == sizes
    for row, ids in enumerate(inputs["input_ids"]):
        left = ids[outputs.columns[row, outputs.attention_mask[row]]]
        assert left[left != IMAGE].tolist() == ids[(ids != IMAGE) & (ids != 0)].tolist()
        for (start, end), (before, after) in zip(
            outputs.chunk_token_spans[row], inputs["chunk_token_spans"][row], strict=True
        ):
            assert set(outputs.columns[row, start:end].tolist()) <= set(range(before, after))


@pytest.mark.parametrize("background", ["white", "navy"])
def test_only_the_background_is_blank(pair, background):
    outputs = pair[0](**pair[0].prepare_images([letter(background), PAGES[0]]), pruning={"skip_blank": True})
    assert outputs.chunk_token_spans.diff()[..., 0].tolist() == [[2, 1, 8], [32] * 3]
    assert outputs.columns[0, 2:4].tolist() == [2 + 8 + 1, 2 + 8 + 2]


def test_visionzips_cues_are_the_towers_attention_and_keys(pair):
    model, inputs, seen = pair[0], pair[0].prepare_images(PAGES[0]), {}
    attention = model.visual.blocks[-1].attn
    watcher = attention.register_forward_pre_hook(
        lambda _, args, named: seen.update(named, states=args[0]), with_kwargs=True
    )
    (attention_stats,) = model.get_image_features(
        inputs["pixel_values"], inputs["image_grid_thw"], output_attention_stats=True
    ).attention_stats
    watcher.remove()
    queries, keys, _ = attention.qkv(seen["states"]).view(-1, 3, 2, 8).unbind(1)
    turned = [part.transpose(0, 1) for part in apply_rotary_pos_emb_vision(queries, keys, *seen["position_embeddings"])]
    received = (turned[0] @ turned[1].mT / 8**0.5).softmax(-1).mean((0, 1))
    expected = torch.cat([received[:, None], keys.mean(1)], 1).view(-1, 4, 9).mean(1)
    if model.config.backbone_type == "qwen2_5_vl":  # its blocks see windows of 2 x 2 tokens in turn
        expected = expected.view(6, 4, 2, 2, 9).transpose(1, 2).flatten(0, 3)
    torch.testing.assert_close(attention_stats, expected, atol=1e-5, rtol=1e-4)


def test_queries_documents_and_int8(pair):
    (model, stock), projection = pair, pair[0].contextual_projection
    floats = model.encode_queries(["a b c", "d"], int8=False)
    states = [
        stock.language_model(torch.tensor([ids])).last_hidden_state[0]
        for ids in ([7, 8, 9, 10], [7, 11], [2, 8, 6, 9, 10])
    ]
    assert_close(torch.tensor(floats), projection(torch.stack([states[0].mean(0), states[1].mean(0)])))
    (chunks,) = model.encode([["a", "b c"]], int8=False)
    assert_close(torch.tensor(chunks), projection(torch.stack([states[2][1], states[2][3:].mean(0)])))
    whole = model.encode_queries(["a b c", "d"])
    assert (whole.dtype, whole.tolist()) == (np.int8, np.round(127 * np.tanh(floats)).tolist())
    unit = model.encode_queries(["a b c", "d"], normalize_embeddings=True)
    np.testing.assert_allclose(unit, whole / np.linalg.norm(whole.astype(float), axis=1, keepdims=True), atol=1e-6)


def test_scoring_takes_the_best_real_band_even_if_it_is_negative():
    pages = [np.array([[3, 4], [0, 9]], np.int8), np.array([[-1, 0]], np.int8)]
    expected = torch.tensor([[0.6, -1], [1.6, -1]])
    assert_close(leanvlm.ChunkedImageModel.score([[5, 0], [[1, 0], [0, 2]]], pages), expected)
    padded = torch.tensor([[[3, 4], [0, 9]], [[-1, 0], [0, 0]]])
    assert_close(leanvlm.ChunkedImageModel.score([[5, 0]], padded, [[True, True], [True, False]]), expected[:1])


def test_what_cannot_work_is_refused(pair):
    model, inputs = pair[0], pair[0].prepare_images(PAGES[0])
    for changes, reason in [
        *(({"pruning": {"method": name}}, "before any question is known") for name in ("sparsevlm", "fastv", "dart")),
        ({"pruning": {"method": "random", "skip_in_tower": True}}, "Leave out skip_in_tower"),
        ({"pruning": {"keep": 0.5, "renumber_positions": True}}, "keep their positions"),
        ({"position_ids": None}, "Pages need position_ids"),
        ({"position_ids": inputs["position_ids"].bfloat16()}, "loses their halves"),
        ({"pixel_values": None}, "do not match"),
    ]:
        with pytest.raises(ValueError, match=reason):
            model(**{**inputs, **changes})
    with pytest.raises(ValueError, match=r"starts at item 2: Image 0 .*absent\.png"):
        model.encode_images([*PAGES[:2], "absent.png"], batch_size=2)
    with pytest.raises(ValueError, match="must both be of one of"):
        leanvlm.ChunkedImageConfig(text_config={"model_type": "llama"})


def test_models_that_answer_refuse_to_skip_blank_regions(stock_toy):
    with pytest.raises(ValueError, match="for the retrieval model"):
        stock_toy.lean({"skip_blank": True})


@torch.enable_grad()
@pytest.mark.slow
def test_the_example_finds_pages_and_bands(tmp_path):
    results = runpy.run_path(str(EXAMPLE))["main"]([str(tmp_path / "out"), "--steps", "150", "--shelves", "1"])
    for shares in results.values():
        assert shares["page"] >= shares["band"] > 0.3  # by chance, 1 in 64
