from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import leanvlm
from leanvlm.models.kernels import int8_layer, int8_linear
from leanvlm.models.kernels.int8 import is_int8, with_int8
from leanvlm.models.kernels.int8_linear import Int8Linear
from leanvlm.models.kernels.weight_stamps import WeightStamp
from tests.toys import Idefics3Toy, LlavaToy, assert_close, generate, step_logits, text


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [96, 50])
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_product_is_near_the_exact_one_for_tokens_of_any_size(tokens, width, dtype, is_packed, monkeypatch):
    monkeypatch.setattr(int8_linear, "has_int_mm", lambda: not is_packed)
    monkeypatch.setattr(int8_linear, "has_amx", lambda: False)
    torch.manual_seed(0)
    linear, inputs = nn.Linear(width, 40, dtype=dtype), torch.randn(1, tokens, width)
    inputs = (inputs * torch.logspace(3, -2, tokens)[:, None]).to(dtype)
    found = Int8Linear(linear)(inputs)
    assert found.dtype == dtype and 0 < max(map(error, found[0], linear(inputs)[0])) < 0.03


@pytest.mark.parametrize(
    ("dtype", "tokens", "is_exact"),
    [(torch.bfloat16, 33, True), (torch.bfloat16, 32, False), (torch.float32, 33, False)],
)
def test_with_amx_many_tokens_stay_in_bfloat16(dtype, tokens, is_exact, monkeypatch):
    monkeypatch.setattr(int8_linear, "has_amx", lambda: True)
    linear, inputs = nn.Linear(64, 40, dtype=dtype), torch.randn(1, tokens, 64, dtype=dtype)
    assert torch.equal(Int8Linear(linear)(inputs), linear(inputs)) == is_exact


def test_an_outlier_channel_does_not_drown_the_others():
    torch.manual_seed(0)
    linear, inputs = nn.Linear(64, 64, bias=False), torch.randn(40, 64)
    inputs[:, 3] = 100
    scales = inputs.abs().amax(1, keepdim=True) / 127
    unrotated = (inputs / scales).round() * scales
    linear.weight.copy_(torch.eye(64))
    assert error(Int8Linear(linear)(inputs), inputs) < error(unrotated, inputs) / 2


def test_changed_weights_count_and_gradients_are_exact():
    linear, inputs = nn.Linear(32, 8, bias=False), torch.randn(3, 32)
    quantized = Int8Linear(linear)
    before = quantized(inputs)
    linear.weight.mul_(2)
    torch.testing.assert_close(deepcopy(quantized)(inputs), 2 * before)
    torch.testing.assert_close(quantized(inputs), 2 * before)
    with torch.enable_grad():
        assert torch.equal(quantized(inputs), linear(inputs))


def test_every_family_stays_near_its_float_logits_and_the_original_is_untouched(toy):
    model, inputs = toy.lean({"method": "none"}), toy.inputs(toy.prompt())
    expected, twin = model(**inputs).logits, with_int8(model)
    assert 0 < error(twin(**inputs).logits, expected) < 0.25
    assert not is_int8(model) and torch.equal(model(**inputs).logits, expected)


@pytest.mark.parametrize("method", ["auto", "sparsevlm", "fastv", "pyramiddrop", "visionzip", "dart", "divprune"])
def test_every_method_prunes_as_much_in_int8(method):
    toy = Idefics3Toy()
    model, inputs = toy.lean({"method": method}), toy.inputs(*toy.mixed_rows())
    found, expected = (
        one.generate(**inputs, max_new_tokens=2, output_pruning=True).pruning for one in (with_int8(model), model)
    )
    assert [one.keep for one in found] == pytest.approx([one.keep for one in expected], abs=0.05)


def test_it_saves_the_original_weights_and_refuses_other_names(tmp_path):
    source = Idefics3Toy().save(tmp_path / "stock")
    model = leanvlm.load(source, quantize="int8")
    model.save_pretrained(tmp_path / "saved")
    assert is_int8(model)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("saved", "stock")))
    with pytest.raises(ValueError, match="Unknown quantize 'int4'"):
        leanvlm.load(source, quantize="int4")


class ExactWeight:
    """In place of `Int8Weight`, so that all but the rounding can be compared with the float model."""

    def __init__(self, *parts):
        self.weight, self.stamp = torch.cat(parts), WeightStamp(*parts)

    def linear(self, inputs, bias):
        return nn.functional.linear(inputs, self.weight.float(), bias)


@pytest.mark.parametrize("pruning", [{"method": "none"}, {"keep": 0.5}], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 4}],
    ids=lambda options: "".join(options),
)
def test_decoding_steps_compute_what_the_float_layers_do(pruning, options, monkeypatch):
    for module in (int8_layer, int8_linear):
        monkeypatch.setattr(module, "Int8Weight", ExactWeight)
    toy = LlavaToy()
    model, rows = toy.lean(pruning), [toy.prompt()] if "prompt_lookup_num_tokens" in options else toy.mixed_rows()
    twin, inputs = with_int8(model), toy.inputs(*rows)
    assert_close(*(step_logits(generate(one, inputs, 6, **options)) for one in (twin, model)))
    assert all(layer.joined for layer in twin.get_decoder().layers)
    more = text(5).ids.expand(len(rows), -1)
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(more)], dim=1)
    assert_close(*(one(more, attention_mask=mask, cache=one(**inputs).cache).logits for one in (twin, model)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_steps_stay_near_the_float_logits_and_follow_changed_weights(dtype):
    model, ids = LlavaToy().lean({"method": "none"}).to(dtype), text(6).ids[None]
    twin = with_int8(model)

    def step(one):
        return one(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits

    before = step(twin)
    assert 0 < error(before, step(model)) < 0.25
    for layer in model.get_decoder().layers:
        layer.mlp.up_proj.weight.neg_()
    assert error(step(twin), step(model)) < 0.25 < error(before, step(model))
    assert torch.equal(step(deepcopy(twin)), step(twin))
