"""Logits and lengths against the stock model, the spec's numbers and the plain version."""

from dataclasses import replace

import pytest
import torch
from transformers import BatchFeature

from tests.plain_sparsevlm import Turn, plain_logits, turn_of
from tests.toys import IMAGE, Sample, assert_close, generate, step_logits, text

pytestmark = pytest.mark.every_family

PRESETS = {
    192: ([300, 200, 110], [309, 204, 113]),
    128: ([303, 110, 36], [312, 117, 39]),
    64: ([66, 30, 17], [82, 32, 18]),
}
VARIANTS = [{}, {"merge_flag": False}, {"prune_flag": False}, {"renumber_positions": True}]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("pruning", [{"method": "none"}, {"keep": 1}])
def test_neutral_settings_equal_stock(toy, side, attention, pruning):
    inputs, stock, model = toy.inputs(*toy.mixed_rows(), side=side), toy.stock(attention), toy.lean(attention=attention)
    assert torch.equal(model(**inputs, pruning=pruning).logits, stock(**inputs).logits)
    assert torch.equal(step_logits(generate(model, inputs, pruning=pruning)), step_logits(generate(stock, inputs)))


def test_unpruned_beams_and_loss_equal_stock(toy):
    inputs, stock, model = toy.inputs(*toy.mixed_rows()), toy.stock(), toy.lean({"method": "none"})
    assert torch.equal(generate(model, inputs, num_beams=3).sequences, generate(stock, inputs, num_beams=3).sequences)
    assert model(**inputs, labels=inputs["input_ids"]).loss == stock(**inputs, labels=inputs["input_ids"]).loss


@pytest.mark.full_attention
def test_without_an_image_logits_equal_stock(toy, side):
    inputs = toy.inputs(text(30), text(11), side=side)
    assert torch.equal(toy.lean()(**inputs).logits, toy.stock()(**inputs).logits)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow(cases=4)
@pytest.mark.full_attention
def test_presets_at_the_papers_size(toy, preset):
    toy = replace(toy, depth=32, side=24)
    sample, model, (kept, remaining) = toy.prompt(question=12), toy.lean({"retained_tokens": preset}), PRESETS[preset]
    lengths = []
    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1] - (len(sample) - 576)))
    logits = model(**toy.inputs(sample)).logits[0]
    assert lengths == [576] * 3 + [remaining[0]] * 4 + [remaining[1]] * 9 + [remaining[2]] * 16
    turn = Turn(0, len(sample), dict(zip([2, 6, 15], kept, strict=True)))
    assert_close(logits, plain_logits(toy.stock("eager"), toy.inputs(sample), [turn]))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.full_attention
def test_prefill_and_decoding_equal_the_plain_version(toy, attention, images, variant):
    if toy.has_axes and "renumber_positions" in variant:
        with pytest.raises(ValueError, match="renumbering would erase"):
            toy.lean(variant)
        return
    sample, model = toy.prompt(images), toy.lean({"keep": 0.45, **variant}, attention)
    outputs = generate(model, toy.inputs(sample))
    whole = Sample(outputs.sequences[0, :-1], sample.tiles)
    expected = plain_logits(toy.stock("eager"), toy.inputs(whole), [turn_of(model, sample)], **variant)
    assert_close(model(**toy.inputs(sample)).logits[0], expected[: len(sample)])
    assert_close(step_logits(outputs)[0], expected[len(sample) - 1 :])


@pytest.mark.parametrize("question", [1, 300], ids=["no token above the mean", "raters in several blocks"])
@pytest.mark.full_attention
def test_very_short_and_long_questions(toy, question):
    sample, model = toy.prompt(question=question), toy.lean()
    expected = plain_logits(toy.stock("eager"), toy.inputs(sample), [turn_of(model, sample)])
    assert_close(model(**toy.inputs(sample)).logits[0], expected)


@pytest.mark.full_attention
def test_a_prompt_that_ends_in_an_image_keeps_its_last_token_as_the_rater(toy):
    sample = text(4) + toy.image(0)
    sample = Sample(sample.ids[: int((sample.ids == IMAGE).nonzero()[-1]) + 1], sample.tiles)
    outputs = toy.lean({"pruning_loc": [0], "merge_flag": False})(**toy.inputs(sample), output_pruning=True)
    attention = toy.stock("eager")(**toy.inputs(sample), output_attentions=True).attentions[0][0, :, -1].mean(0)
    candidates, (stage,) = (sample.ids == IMAGE).nonzero()[:-1, 0], outputs.pruning[0].stages
    assert torch.equal(stage.kept, candidates[attention[candidates].topk(len(stage.kept)).indices].sort().values)
    assert outputs.logits[0, -1].abs().min() > 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.full_attention
def test_half_precision_follows_float32(toy, side, attention, dtype):
    pruning = {"keep": 0.95, "pruning_loc": [5]}  # late and light, so that a flipped near-tie moves the logits little
    inputs, model = toy.inputs(*toy.mixed_rows(), side=side), toy.lean(pruning, attention)
    expected = generate(model, inputs, 1, output_pruning=True)
    outputs = generate(model.to(dtype), BatchFeature(inputs).to(dtype), 3, output_pruning=True)
    assert outputs.cache.layers[-1].keys.dtype == dtype
    assert step_logits(outputs).isfinite().all()
    assert torch.cosine_similarity(outputs.logits[0], expected.logits[0]).min() > 0.95
    assert [row.tokens_per_layer for row in outputs.pruning] == [row.tokens_per_layer for row in expected.pruning]


def test_embeddings_and_encoded_images_give_the_same(toy):
    inputs, model = toy.inputs(*toy.mixed_rows()), toy.lean()
    expected = step_logits(generate(model, inputs))
    embedded = {**inputs, "input_ids": None, "inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    assert_close(step_logits(generate(model, embedded)), expected)
    assert_close(step_logits(generate(model, toy.encoded(model, inputs))), expected)


def test_constructors_leave_the_stock_attributes(stock_toy):
    """Ours skip the stock `__init__`, so an attribute that transformers adds there would be missing."""
    ours, plain = stock_toy.lean({"method": "none"}), (bool, int, float, str, type(None))
    for name, stock in stock_toy.stock().named_modules():
        own = ours.get_submodule(name)
        assert (own._modules.keys(), own._buffers.keys()) == (stock._modules.keys(), stock._buffers.keys()), name
        assert vars(stock).keys() <= vars(own).keys(), name
        values = {key: value for key, value in vars(stock).items() if isinstance(value, plain)}
        assert {key: getattr(own, key) for key in values} == values, name
