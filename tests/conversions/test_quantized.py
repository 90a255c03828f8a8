"""Quantized weights, against the stock class quantized alike and against the same weights in float32."""

from itertools import cycle

import pytest
import torch
import transformers
from transformers import BatchFeature

import leanvlm
from leanvlm.models.families import FAMILIES, find_family
from tests.conversions.test_assembly import save_llama, save_tower
from tests.quantizing import QUANTIZERS, WEIGHTS_ONLY, dequantized, quantization
from tests.qwen_toys import BACKBONES, model_and_stock, page, stock_config, tokenizer
from tests.toy_families import HYBRIDS, RELATIVES, TOYS
from tests.toys import assert_close, generate, step_logits

STOCK = [family.name for family in FAMILIES if family.stock_model and family.name not in RELATIVES]
BUDGETED = ("sparsevlm", "visionzip", "fastv", "divprune", "dart", "pyramiddrop", "random")
pytestmark = pytest.mark.usefixtures("generic_cpu_kernel")


@pytest.mark.parametrize(("family", "quantizer"), [*zip(TOYS, cycle(WEIGHTS_ONLY))])
@pytest.mark.slow(cases=4)
def test_every_method_gives_what_it_gives_on_the_dequantized_weights(family, quantizer, tmp_path):
    toy = TOYS[family](depth=4, tower_spread=0.2)
    model, plain = leanvlm.load(toy.save(tmp_path), quantization_config=quantization(quantizer)), toy.lean()
    plain.load_state_dict(dequantized(model))
    inputs = toy.inputs(toy.prompt(1, 5), toy.prompt(0, 3))
    methods = ("visionzip", "divprune", "random") if family in HYBRIDS else BUDGETED
    for pruning in ({"method": "auto"}, *({"method": name, "keep": 0.7} for name in methods)):
        assert_close(*(step_logits(generate(one, inputs, 2, pruning=pruning)) for one in (model, plain)))
    assert not torch.allclose(model(**inputs).logits, toy.lean()(**inputs).logits, atol=1e-2)


@pytest.mark.parametrize(("family", "quantizer"), [*zip(STOCK, cycle(QUANTIZERS))])
@pytest.mark.slow(cases=2)
def test_a_checkpoint_of_the_stock_class_loads_and_converts(family, quantizer, tmp_path):
    toy = TOYS[family](depth=4)
    source, stored = toy.save(tmp_path / "source"), toy.save(tmp_path / "stored")
    stock = find_family(family).stock_model.from_pretrained(source, quantization_config=quantization(quantizer))
    stock.save_pretrained(stored)
    out, inputs = leanvlm.convert(stored, tmp_path / "out", {"keep": 0.7}), toy.inputs(toy.prompt())
    assert (out / "model.safetensors").read_bytes() == (stored / "model.safetensors").read_bytes()
    assert "quantized with" in (out / "README.md").read_text()
    fresh = leanvlm.load(source, {"keep": 0.7}, quantization_config=quantization(quantizer))
    for model in (
        fresh,
        leanvlm.load(stored, {"keep": 0.7}),
        transformers.AutoModelForMultimodalLM.from_pretrained(out),
    ):
        assert_close(model(**inputs, pruning={"method": "none"}).logits, stock(**inputs).logits)
        assert_close(model(**inputs).logits, fresh(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "quantizer"), [("idefics3", "nf4"), ("megrezo", "llm_int8"), ("smallvlm", "torchao")]
)
def test_stored_weights_run_in_their_own_dtype(family, quantizer, tmp_path):
    toy = TOYS[family]()
    model = leanvlm.load(
        toy.save(tmp_path / "source"), dtype=torch.bfloat16, quantization_config=quantization(quantizer)
    )
    model.save_pretrained(toy.save(tmp_path / "stored"))
    out = leanvlm.convert(tmp_path / "stored", tmp_path / "out", model.config.pruning)
    with pytest.warns(UserWarning, match="quantized in bfloat16, so the model runs in that and not in float32"):
        again = leanvlm.load(out, dtype=torch.float32)
    inputs = BatchFeature(toy.inputs(toy.prompt())).to(torch.bfloat16)
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(("kind", "quantizer"), [*zip(BACKBONES, cycle(QUANTIZERS))])
def test_the_retriever_with_a_quantized_projection(kind, quantizer, tmp_path):
    plain, _ = model_and_stock(kind)
    for part in (plain, plain.processor):
        part.save_pretrained(tmp_path / "source")
    model = leanvlm.load(tmp_path / "source", quantization_config=quantization(quantizer, skip=["nothing"]))
    assert type(model.contextual_projection.weight) is not torch.nn.Parameter
    plain.load_state_dict(dequantized(model))
    for part in (model, plain.processor):
        part.save_pretrained(tmp_path / "stored")
    stored = leanvlm.load(leanvlm.convert(tmp_path / "stored", tmp_path / "out"))

    def vectors(one):
        pruning = {"method": "visionzip", "keep": 0.5} if quantizer in WEIGHTS_ONLY else None
        (bands,) = one.encode_images([page(64, 96)], int8=False, pruning=pruning)
        return torch.cat([torch.tensor(bands), torch.tensor(one.encode_queries("a b c", int8=False))])

    assert_close(vectors(stored), vectors(model))
    error = (vectors(model) - vectors(plain)).norm(dim=1) / vectors(plain).norm(dim=1)
    assert error.max() < (1e-3 if quantizer in WEIGHTS_ONLY else 0.1)


def test_conversions_that_rewrite_tensors_refuse_quantized_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tower("tower")
    save_llama("llama")
    transformers.AutoModel.from_config(stock_config("qwen2_vl")).save_pretrained("qwen")
    tokenizer(for_retrieval=False).save_pretrained("qwen")
    for name, auto in (("llama", transformers.AutoModelForCausalLM), ("qwen", transformers.AutoModel)):
        auto.from_pretrained(name, quantization_config=quantization("nf4")).config.save_pretrained(name)
    with pytest.raises(ValueError, match=r"llama is quantized with bitsandbytes.*quantize the result"):
        leanvlm.assemble("tower", "llama", "out")
    with pytest.raises(ValueError, match="qwen is quantized with bitsandbytes"):
        leanvlm.convert("qwen", "out", family="chunked")
