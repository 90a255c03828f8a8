"""What the benchmark runs, counts and computes. No test here depends on how long anything takes."""

import json

import pytest
import torch
from PIL import Image

from leanvlm.evaluation import benchmark, timing
from leanvlm.evaluation.shapes import SHAPES, Shape, random_model
from leanvlm.evaluation.timing import Candidate, stock_twin
from leanvlm.evaluation.workloads import synthetic_workload, visual_tokens
from leanvlm.models.families import find_family
from leanvlm.storage.journal import Journal
from tests.toy_families import only_on
from tests.toys import SAMPLE_IMAGE


def test_the_baseline_is_the_stock_class_on_the_same_tensors(toy):
    model, inputs = toy.lean(), toy.inputs(toy.prompt())
    twin = stock_twin(model)
    if stock_class := find_family(toy.family).stock_model:
        assert type(twin) is stock_class
        assert not [module for module in twin.modules() if type(module).__module__.startswith("leanvlm")]
    assert model.config.pruning_settings().prunes
    assert [weight.data_ptr() for weight in twin.parameters()] == [weight.data_ptr() for weight in model.parameters()]
    assert torch.equal(twin(**inputs).logits, toy.stock()(**inputs).logits)


def test_the_7b_shape_has_the_published_size():
    with torch.device("meta"):
        model = find_family("llava").model(SHAPES["llava-1.5-7b"].config())
    assert model.num_parameters() == 7_063_427_072


def test_the_megrez_shape_has_the_published_sizes_and_tokens():
    shape = SHAPES["megrez-3b"]
    with torch.device("meta"):
        backbone = find_family("megrezo").backbone(shape.config())
    parts = backbone.language_model.layers, backbone.language_model.embed_tokens, backbone.vision_tower
    billions = [sum(weight.numel() for weight in part.parameters()) / 1e9 for part in (*parts, backbone.audio_tower)]
    assert billions == pytest.approx([2.29, 0.31, 0.42, 0.64], abs=0.005)
    inputs = synthetic_workload(shape.config(), Image.new("RGB", shape.image_size))([0, 1])
    assert visual_tokens(shape.config(), inputs).tolist() == [448, 448]
    assert inputs["attention_mask"].sum(1).tolist() == [448 + 14 + 2 + 40, 448 + 14 + 2 + 16]  # markers and line breaks


def test_the_qwen_shape_has_the_published_size_and_its_tiny_twin_runs(cli):
    with torch.device("meta"):
        model = find_family("qwen3_vl").model(SHAPES["qwen3-vl-2b"].config())
    assert model.num_parameters() == pytest.approx(2.13e9, abs=5e6)
    status, out, _ = cli(
        "bench", "--shape", "qwen3-vl-tiny", "--rounds", 1, "--new-tokens", 1, "--dtype", "float32", "--json"
    )
    assert (status, json.loads(out)["results"][1]["keep"] < 1) == (0, True)


@only_on("qwen3_5", "internvl")
def test_bench_and_eval_on_the_families_whose_cache_or_encoder_differs(cli, checkpoint, tmp_path):
    (questions := tmp_path / "questions.jsonl").write_text(json.dumps({"image": SAMPLE_IMAGE, "question": "w20"}))
    assert cli("bench", "--model", checkpoint, "--rounds", 1, "--new-tokens", 1)[0] == 0
    flags = "--model", checkpoint, "--dtype", "float32", "--timed", 0, "--work", tmp_path / "work"
    status, table, _ = cli("eval", questions, *flags)
    assert (status, "auto: every reply is the stock model's" in table) == (0, True)


def test_a_shape_and_its_rows():
    config = Shape(128, 64, 64).config()
    inputs = synthetic_workload(config, Image.new("RGB", (50, 40)))([0, 1])
    assert inputs["attention_mask"].sum(1).tolist() == [576 + 40, 576 + 16]
    outputs = random_model(config, torch.device("cpu"), torch.float32)(**inputs, logits_to_keep=1, output_pruning=True)
    assert outputs.logits.isfinite().all()
    assert outputs.logits.std() > 0
    assert outputs.pruning[0].keep == 206.5 / 576


@pytest.mark.slow(cases=3)
def test_bench_on_a_checkpoint(cli, checkpoint, tmp_path):
    command = [
        "bench",
        "--model",
        checkpoint,
        "--keep",
        0.6,
        0.4,
        "--rounds",
        2,
        "--new-tokens",
        2,
        "--dtype",
        "float32",
    ]
    command += ["--journal", tmp_path / "journal.json"]
    report = json.loads(cli(*command, "--json")[1])
    (visual,), (words,) = report["visual_tokens"], report["text_tokens"]
    assert [result["name"] for result in report["results"]] == ["stock", "sparsevlm 0.6", "sparsevlm 0.4"]
    for result in report["results"]:
        per_token = 8 * 2 * 2 * 8 * 4  # layers, keys and values, heads, head size, bytes
        assert result["cache_bytes"] == pytest.approx(per_token * (words + result["keep"] * visual))
        assert result["peak_bytes"] > result["cache_bytes"]
        assert (result["pruning_share"] > 0) == (result["name"] != "stock")
    status, table, progress = cli(*command)
    assert (status, "round 1" in progress) == (0, False)  # resumed
    assert all(label in table for label in ("- tower, ms", "Decoding, tokens/s", "Peak memory", "sparsevlm 0.4"))
    status, _, err = cli(*command, "--batch", 2)
    assert (status, "of a run with other visual_tokens" in err) == (2, True)


@pytest.mark.slow(cases=2)
def test_bench_on_a_batch(cli, checkpoint):
    status, table, progress = cli("bench", "--model", checkpoint, "--batch", 3, "--rounds", 1, "--new-tokens", 1)
    assert status == 0
    assert "Batch's gain over its rows'" in table
    assert "row 3 alone" in progress


def test_the_parts_of_a_request(toy, monkeypatch):
    ticks = iter([0, 1, 3, 4, 7, 9, 13])  # start, inputs, tower, the prompt's echo, three tokens
    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks))
    times = timing.time_request(Candidate("", toy.lean()), lambda: timing.BatchFeature(toy.inputs(toy.prompt())), 3)
    assert times == {"image_processing": 1, "tower": 2, "language_model": 4, "first_token": 7, "decoding_step": 3}


def test_rounds_interleave_and_an_interrupted_run_resumes(monkeypatch, tmp_path):
    order = []

    def time_request(candidate, *_):
        order.append(candidate.name)
        if len(order) == 6:
            raise KeyboardInterrupt
        return {"language_model": 6.0 if candidate.name == "a" else 2.0}

    monkeypatch.setattr(benchmark, "time_request", time_request)
    monkeypatch.setattr(benchmark, "profile_request", lambda *_: {})
    run = benchmark.Benchmark([Candidate("a", None), Candidate("b", None)], list, 1, 1, print).run
    with pytest.raises(KeyboardInterrupt):
        run(3, Journal(tmp_path / "journal", {}))
    results = run(3, Journal(tmp_path / "journal", {}))
    assert "".join(order) == "ab" + "ab" + "ba" + "ab" + "ba" + "ab"  # warm-up, 1, 2 (lost); warm-up, 2, 3
    assert results[1]["speedup"]["language_model"] == {"median": 3, "min": 3, "max": 3}


def test_ratios_are_taken_within_a_round():
    rounds = [{"stock": {"tower": stock}, "ours": {"tower": ours}} for stock, ours in [(4, 1), (6, 3), (10, 2)]]
    assert benchmark.summarise(rounds, "ours", "stock") == {
        "seconds": {"tower": {"median": 2, "min": 1, "max": 3}},
        "speedup": {"tower": {"median": 4, "min": 2, "max": 5}},
    }


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("my notes", "not a leanvlm journal"),
        ("[]", "not a leanvlm"),
        ('{"format": 3, "setup": {}, "results": {}}', "Upgrade"),
    ],
)
def test_a_foreign_file_is_not_overwritten(tmp_path, content, reason):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=reason):
        Journal(tmp_path / "file", {})
    assert (tmp_path / "file").read_text() == content
