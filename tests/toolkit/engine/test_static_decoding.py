from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from transformers import CompileConfig, DynamicCache

from leanvlm.engine import static_decoding
from leanvlm.engine.static_decoding import prefill_cache_bytes, static_options
from tests.toy_families import TOYS
from tests.toys import generate

TOY = TOYS["llava"](depth=3)
STATIC, LONG = {"cache_implementation": "static"}, {"max_new_tokens": 512}


@pytest.fixture
def model():
    return TOY.lean({"pruning_loc": [1]})


@pytest.fixture
def accelerated(model, monkeypatch):
    """The CPU counts as an accelerator with Triton."""
    monkeypatch.setattr(static_decoding, "COMPILED_ON", ("cpu",))
    monkeypatch.setattr(static_decoding, "find_spec", lambda name: name)
    return model


def test_the_cpu_keeps_the_dynamic_cache(model):
    assert static_options(model, LONG) == {}


def test_only_long_plain_requests_on_the_main_thread_get_a_static_cache(accelerated):
    assert static_options(accelerated, LONG) == STATIC
    assert static_options(accelerated, {"max_new_tokens": 9, "compile_config": CompileConfig()}) == STATIC
    for options in [
        {"max_new_tokens": 511},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache": DynamicCache()},
        {"cache_implementation": "dynamic"},
        {"prompt_lookup_num_tokens": 4},
        {"prefill_chunk_size": 64},
    ]:
        assert static_options(accelerated, LONG | options) == {}, options
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(static_options, accelerated, LONG).result() == {}
    accelerated.generation_config.disable_compile = True
    assert static_options(accelerated, LONG) == {}


def test_a_model_whose_step_is_not_one_graph_keeps_the_dynamic_cache(accelerated):
    text = accelerated.config.text_config
    for owner, name, value in [
        (accelerated, "hf_device_map", {"model": "cpu", "lm_head": "disk"}),
        (accelerated, "_tp_size", 2),
        (accelerated, "hf_quantizer", SimpleNamespace(is_compileable=False)),
        (text, "_attn_implementation", "flash_attention_2"),
        (text, "sliding_window", 4096),
        (text, "rope_parameters", {"rope_type": "dynamic"}),
        (static_decoding, "find_spec", lambda name: None),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value, raising=False)
            assert static_options(accelerated, LONG) == {}, name
        assert static_options(accelerated, LONG) == STATIC


@pytest.mark.parametrize("pruning", [None, {"method": "none"}], ids=["pruned", "unpruned"])
@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
def test_the_bytes_after_prefill(model, pruning, options):
    inputs = TOY.inputs(TOY.prompt(), TOY.prompt(seed=1))
    layers = model(**inputs, pruning=pruning).cache.layers
    expected = sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in layers)
    assert prefill_cache_bytes(generate(model, inputs, 3, pruning=pruning, **options).cache, 3) == expected
    assert prefill_cache_bytes(None, 3) == 0
