"""Every command on quantized and on offloaded weights gives what it gives on the same weights, plain and in memory."""

import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import leanvlm
from leanvlm.cli.loading_flags import chosen_loader
from leanvlm.cli.main import build_parser
from leanvlm.evaluation.timing import stock_twin
from leanvlm.runtime.processes import ProcessGroup
from tests.conversions.test_assembly import save_llama
from tests.device_maps import device_map
from tests.quantizing import dequantized, quantization
from tests.qwen_toys import page
from tests.toy_families import TOYS
from tests.toys import Idefics3Toy, assert_close, generate, step_logits

SHORT = ("--max-new-tokens", 3)
BENCH = ("bench", "--image", "1.png", "--question", "w20", "--rounds", 1, "--new-tokens", 1)
ON_DISK = ("--device-map", '{"": "disk"}', "--offload-folder", "offload")

pytestmark = pytest.mark.usefixtures("generic_cpu_kernel")


@pytest.fixture
def run(cli, here):
    for seed in (1, 2):
        page(64, 96, seed).save(f"{seed}.png")
    Path("q.jsonl").write_text("".join(f'{{"image": "{seed}.png", "question": "w2{seed}"}}\n' for seed in (1, 2)))

    def run(*words):
        status, out, err = cli(*words, "--json")
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()][-1]

    return run


def answers(run, monkeypatch, name, *flags):
    """Of the commands that give text."""
    monkeypatch.setattr("sys.stdin", io.StringIO("w22\n"))
    run("ask", "--batch", "q.jsonl", "--out", f"{name}.jsonl", *SHORT, *flags)
    return {
        "batch": [json.loads(line)["answer"] for line in Path(f"{name}.jsonl").read_text().splitlines()],
        "ask": run("ask", "1.png", "w20", *SHORT, *flags)["answer"],
        "chat": run("ask", "--chat", "1.png", "w20", *SHORT, *flags)["answer"],
        "show": run("show", "1.png", "w20", *SHORT, *flags)["stages"],
        "mix": run("mix", "<image:a> w20 {w21|w22}", "--image", "a=1.png", *SHORT, *flags)["texts"],
    }


def measures(run, *flags):
    """Of the commands that run the stock class too."""
    bench = run(*BENCH, *flags)
    return {
        "eval": run("eval", "q.jsonl", "--keep", 0.7, "--timed", 1, *SHORT, *flags)["replies"],
        "bench": [(one["keep"], one["cache_bytes"]) for one in bench["results"]],
    }, bench["weight_bytes"]


def tuned(run, *flags):
    return run("tune", "q.jsonl", "--keep", 0.7, "--timed", 1, *SHORT, *flags)


def hits(run, name, *flags):
    run("index", "1.png", "2.png", "--out", name, *flags)
    found = run("search", name, "a b", *flags)["hits"]
    return [value for hit in found for value in (int(Path(hit["file"]).stem), hit["band"], hit["score"])]


def quantize(source, quantizer, **options):
    """Into the folder `quantized`, and the same weights in float32 into `plain`."""
    model, plain = leanvlm.load(source, quantization_config=quantization(quantizer, **options)), leanvlm.load(source)
    plain.load_state_dict(dequantized(model))
    for folder, one in (("quantized", model), ("plain", plain)):
        one.save_pretrained(folder)
        leanvlm.load_processor(source).save_pretrained(folder)


def stored_bytes():
    return sum(one.nbytes for one in load_file("quantized/model.safetensors").values())


@pytest.mark.usefixtures("choosing_dtypes")
def test_stored_quantized_weights(run, llava, monkeypatch):
    quantize(llava, "nf4")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    ours, plain = ("--model", "quantized"), ("--model", "plain", "--dtype", "float32")
    assert answers(run, monkeypatch, "ours", *ours) == answers(run, monkeypatch, "plain", *plain)
    assert measures(run, *ours) == (measures(run, *plain)[0], stored_bytes())
    assert tuned(run, *ours)["dtype"] == "float32"


def test_bench_counts_torchaos_weights_as_they_are_held(run, llava):
    quantize(llava, "torchao")
    assert run(*BENCH, "--model", "quantized")["weight_bytes"] == stored_bytes()


def test_another_dtype_for_quantized_weights_is_one_warning(cli, run, llava):
    quantize(llava, "nf4")
    status, out, err = cli("ask", "1.png", "w20", "--model", "quantized", "--dtype", "bfloat16", "--json", *SHORT)
    assert (status, json.loads(out)["dtype"], err.count("warning: The weights were quantized in float32")) == (
        0,
        "float32",
        1,
    )


def test_offloaded_weights(cli, run, monkeypatch):
    toy = Idefics3Toy(depth=4, side=2)
    plain = "--model", toy.save(Path("model")), "--dtype", "float32"
    expected = answers(run, monkeypatch, "plain", *plain)
    assert answers(run, monkeypatch, "ours", *plain, *ON_DISK) == expected
    limited = "--device-map", "auto", "--max-memory", "cpu=50KB", "--offload-folder", "offload"
    result = run("ask", "1.png", "w20", *SHORT, *plain, *limited)
    assert (result["answer"], result["device"]) == (expected["ask"], "cpu")
    resumed = run("ask", "--batch", "q.jsonl", "--out", "plain.jsonl", *SHORT, *plain, *ON_DISK)
    assert (resumed["earlier"], resumed["answered"]) == (2, 0)
    status, _, err = cli("bench", *plain, *ON_DISK)
    assert (status, "Keep model.vision_model on the main device" in err) == (2, True)
    Path("map.json").write_text(json.dumps(device_map(toy.lean(), "cpu", "disk", 2)))
    split = *plain, "--device-map", "map.json", "--offload-folder", "offload"
    assert measures(run, *split) == measures(run, *plain)
    assert tuned(run, *split)["device_map"]["lm_head"] == "disk"


def test_eval_with_the_first_module_offloaded(run, llava):
    words = "eval", "q.jsonl", "--model", llava, "--dtype", "float32", "--timed", 1, *SHORT
    offloaded = run(*words, *ON_DISK)
    assert (offloaded["replies"], offloaded["device"]) == (run(*words)["replies"], "cpu")


def test_the_retriever_quantized_and_offloaded(run, retriever):
    quantize(retriever, "nf4", skip=["nothing"])
    expected = pytest.approx(hits(run, "a", "--model", "plain", "--dtype", "float32"), abs=1e-2)
    assert hits(run, "b", "--model", "quantized") == expected
    assert hits(run, "c", "--model", "plain", "--dtype", "float32", *ON_DISK) == expected


def test_mix_on_an_offloaded_causal_model(run):
    save_llama("llama")
    words = "mix", "w20 w21 w22 {w23|w24 w25}", "--model", "llama", *SHORT
    assert run(*words, *ON_DISK)["texts"] == run(*words)["texts"]


@pytest.mark.parametrize("family", ["llava_next", "qwen3_vl", "megrezo"])
def test_the_stock_twin_of_an_offloaded_model(family, tmp_path):
    toy = TOYS[family]()
    places = device_map(toy.lean(), "cpu", "disk", 2, rest="disk")
    model = leanvlm.load(toy.save(tmp_path / "model"), device_map=places, offload_folder=tmp_path / "offload")
    inputs, twin = toy.inputs(toy.prompt()), stock_twin(model)
    assert_close(step_logits(generate(twin, inputs, 2)), step_logits(generate(toy.stock(), inputs, 2)))
    assert_close(model(**inputs).logits, toy.lean({"method": "auto"})(**inputs).logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_attention_is_the_one_asked_for(run, llava, monkeypatch, attention):
    calls, fused = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *args, **kw: calls.append(1) or fused(*args, **kw)
    )
    run("ask", "1.png", "w20", "--model", llava, "--attn-implementation", attention, *SHORT)
    assert bool(calls) == (attention == "sdpa")


def test_a_journal_is_of_one_attention_and_an_older_one_resumes(cli, run, llava):
    words = *BENCH, "--model", llava, "--journal", "j.json"
    first, journal = run(*words), json.loads(Path("j.json").read_text())
    for name in ("revision", "device_map", "max_memory", "attn_implementation"):
        del journal["setup"][name]
    Path("j.json").write_text(json.dumps(journal))
    assert run(*words) == first
    status, _, err = cli(*words, "--attn-implementation", "eager")
    assert (status, "other attn_implementation" in err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--device-map", "auto", "--device", "cpu"], "Give one of them"),
        (["--device-map", "autp"], "no device 'autp'"),
        (["--device-map", '{"": 99}'], "no device"),
        (["--device-map", '{"": cpu}'], "not valid JSON"),
        (["--device-map", '{"": null}'], "a device for each module"),
        (["--device-map", "absent.json"], "Cannot read absent.json"),
        (["--device-map", '{"model": "cpu"}'], "does not give any device for the following parameters: lm_head"),
        (["--max-memory", "cpu=1GB"], "Add --device-map auto"),
        (["--device-map", "auto", "--max-memory", "cpu=much"], "such as 0=20GiB"),
        (["--offload-folder", "offload"], "Add --device-map"),
        (["--attn-implementation", "flash_attention_2", "--device", "cpu"], "needs a GPU"),
        (["--attn-implementation", "quick"], "quick"),
        (["--attn-implementation", "paged|eager"], "continuous batching"),
    ],
)
def test_a_mistake_exits_2_with_one_line(cli, run, llava, flags, reason):
    status, out, err = cli("ask", "1.png", "w20", "--model", llava, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert reason in err


def test_a_missing_package_exits_2_with_one_line(cli, run, llava, monkeypatch):
    quantize(llava, "nf4")
    monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda: False)
    status, _, err = cli("ask", "1.png", "w20", "--model", "quantized")
    assert (status, err.count("\n"), "pip install -U bitsandbytes" in err) == (2, 1, True)


def test_a_map_is_refused_under_a_launcher():
    arguments = build_parser().parse_args(["index", "pages", "--out", "index", "--device-map", "auto"])
    with pytest.raises(ValueError, match="without the launcher"):
        chosen_loader(arguments, ProcessGroup(size=2))
