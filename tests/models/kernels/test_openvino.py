"""The graphs, against the torch classes in float32."""

import json
import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass
from random import Random

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForImageTextToText

from leanvlm import Engine
from leanvlm.cli import terminal
from leanvlm.cli.loading_flags import advise_on
from leanvlm.cli.main import main
from leanvlm.engine.exact_decoder import TORCH_STEPS
from leanvlm.evaluation.evaluator import Evaluator
from leanvlm.models.kernels.int8 import with_int8
from leanvlm.models.kernels.runtime import Runtime, _is_installed
from tests.models.kernels.test_int8 import error
from tests.toolkit.engine.test_loop import TEXT, add, finish
from tests.toolkit.requesting import asking, read_lines, requests, write_lines
from tests.toolkit.watching import watched_passes
from tests.toys import VOCABULARY, Idefics3Toy, tokenizer

pytestmark = pytest.mark.skipif(not _is_installed(), reason="needs the extra cpu")
MERGING = {"method": "none", "tower": {"merge_tiles_below": 0.5}}
NONE = {"method": "none"}


@dataclass(frozen=True)
class WideToy(Idefics3Toy):
    """Its heads have a size that OpenVINO's attention takes."""

    depth: int = 2
    tower_spread: float | None = 0.2

    def text_config(self):
        config = super().text_config(head_dim=32)
        config.rope_parameters["rope_theta"] = 100.0
        return config


TOY = WideToy()


@pytest.fixture(autouse=True)
def _with_runtime(monkeypatch):
    monkeypatch.delenv("LEANVLM_OPENVINO")


@pytest.fixture(scope="module")
def model():
    """Its language model's weights lose nothing in int8, and no norm or bias is neutral."""
    model, random = TOY.lean(NONE), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn(weight.shape, generator=random)
        elif "text_model.layers" in name or "lm_head" in name:
            steps = weight.abs().amax(1, keepdim=True) / 127
            weight.data = (weight / steps).round() * steps
    return model


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = TOY.save(tmp_path_factory.mktemp("wide"))
    model.save_pretrained(folder)
    return folder


def engine_of(model, **options):
    return Engine(model, processor=TOY.processor(tokenizer()), **options)


def features(engine, settings=MERGING):
    settings = engine.settings_for(settings)
    encoded = engine.encode(engine.inputs([engine.dialogue(asking(1))]), settings)["mm_encoder_outputs"]["image"]
    return encoded.per_token()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [MERGING, MERGING | {"method": "visionzip"}], ids=["merging", "stats"])
def test_the_encoder_stays_near_the_float_one(model, settings, dtype, monkeypatch):
    own = deepcopy(model)
    expected, engine = features(engine_of(own.to(dtype)), settings), engine_of(own, quantize="int8")
    monkeypatch.setattr(type(model.model.vision_model.encoder.layers[0]), "forward", None)
    found = features(engine, settings)
    assert torch.equal(found["patch_work"], expected["patch_work"]) and found["patch_work"].mean() < 0.96
    assert all(0 < error(found[name], expected[name]) < 0.08 for name in found.keys() - {"patch_work", "shown"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_side_by_side_get_what_each_gets_alone(model, dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    tower = Runtime(with_int8(deepcopy(model).to(dtype))).model.model.vision_model
    patches, random = torch.arange(tower.embeddings.num_patches), torch.Generator().manual_seed(0)
    group_ids = torch.stack([patches // 4 * 4, patches, torch.full_like(patches, -1), patches // 2 * 2, patches])
    tiles = torch.randn(len(group_ids), 3, *[tower.config.image_size] * 2, generator=random).to(dtype)
    together = tower.run_groups(tiles, group_ids, with_before_last=True)
    alone = [tower.run_groups(tiles[[one]], group_ids[[one]], with_before_last=True) for one in range(len(tiles))]
    assert all(torch.equal(own, torch.cat(parts)) for own, *parts in zip(together, *alone, strict=True))
    assert together.last.flatten(1).any(1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize(("dtype", "most_error"), [(torch.float32, 0.05), (torch.bfloat16, 0.12)])
def test_rows_that_join_leave_and_take_back_tokens_get_their_own_scores(model, dtype, most_error):
    decoder, random, rows, cache = Runtime(with_int8(deepcopy(model).to(dtype))).decoder, Random(0), [], None

    def tokens(most):
        return np.array(random.choices(range(20, VOCABULARY), k=random.randint(1, most)))

    def expected(before, new):
        return model(torch.tensor([[*before, *new]])).logits[0, len(before) :]

    for _ in range(30):
        if not rows or random.random() < 0.3:
            prompt, own = tokens(300), decoder.empty_cache()
            scores = decoder.prefill(own, model.get_input_embeddings()(torch.tensor(prompt)), None, None)
            assert error(scores, expected([], prompt)[-1:]) < 2 * most_error
            own.advance([len(prompt)])
            cache.join(own) if rows else (cache := own.shared())
            rows.append([*prompt])
        new = [tokens(40) for _ in rows]
        assert error(decoder.decode(cache, new), torch.cat([*map(expected, rows, new)])) < most_error
        cache.advance(kept := [random.randint(1, len(one)) for one in new])
        rows = [[*row, *one[:count]] for row, one, count in zip(rows, new, kept, strict=True)]
        cache.keep_rows(staying := [row for row in range(len(rows)) if random.random() < 0.85])
        rows = [rows[row] for row in staying]


@pytest.fixture
def by_default(saved, monkeypatch):
    monkeypatch.setattr("leanvlm.models.idefics3.configuration_idefics3.has_256m_shape", lambda _: True)
    monkeypatch.setattr("leanvlm.runtime.loader.has_vnni", lambda: True)
    return Engine(saved, MERGING, max_new_tokens=6)


def test_requests_for_the_graph_for_stages_and_for_the_stock_model_run_together(by_default, model):
    asked = [
        (asking(0), MERGING),
        (asking(1), NONE),
        (TEXT, MERGING),
        (asking(2), {"method": "fastv", "pruning_loc": [0]}),
    ]
    alone = [Engine(by_default.source).answer(one, pruning=own, max_new_tokens=6).token_ids for one, own in asked]
    completions = [add(by_default, one, pruning=own) for one, own in asked]
    with watched_passes() as passes:
        finish(by_default)
    assert [one.token_ids for one in completions] == alone
    assert max(passes.steps) == 2 and sum(passes.steps) == 10  # torch runs the stock model and the stages
    assert alone[1] == engine_of(model).answer(asking(1), max_new_tokens=6).token_ids


def test_int8_is_the_default_only_with_evidence_and_if_nothing_else_is_asked_for(by_default, model, monkeypatch):
    def quantize(source=by_default.source, pruning=MERGING, **options):
        engine = Engine(source, pruning, processor=by_default.processor, lazy=True, **options)
        return engine.quantize_for(engine.pruning)

    assert quantize() == quantize(pruning=NONE, quantize="int8") == "int8"
    others = [{"quantize": "none"}, {"dtype": "float32"}, {"device_map": "cpu"}, {"pruning": NONE}, {"source": model}]
    assert [quantize(**options) for options in others] == [None] * len(others)
    monkeypatch.setattr("leanvlm.models.idefics3.configuration_idefics3.has_256m_shape", lambda _: False)
    assert quantize() is None


def test_a_file_is_finished_in_the_precision_that_it_was_begun_in(by_default, tmp_path, monkeypatch):
    def precisions(out, count, *flags):
        write_lines(requests(count))
        main(
            [*f"ask --batch requests.jsonl --max-new-tokens 2 --out {out} --model {by_default.source}".split(), *flags]
        )
        return [line["made_from"].get("quantize") for line in read_lines(out)]

    monkeypatch.chdir(tmp_path)
    merging = "--pruning", json.dumps(MERGING)
    assert precisions("a.jsonl", 1, *merging, "--quantize", "none") == [None]
    assert precisions("a.jsonl", 2, *merging) == [None] * 2
    assert precisions("b.jsonl", 1, *merging) == ["int8"]
    assert precisions("b.jsonl", 2, *merging) == ["int8"] * 2


def test_eval_runs_each_candidate_as_the_commands_would(by_default, tmp_path):
    evaluator = Evaluator.for_questions(by_default, [], tmp_path, 2, terminal)
    asked = [(MERGING, None), (MERGING, "none"), (NONE, None), (NONE, "int8")]
    candidates = [evaluator.candidate("", *one) for one in asked]
    assert [evaluator.engine_of(one).runtime_for(one.settings).is_used for one in candidates] == [
        True,
        False,
        False,
        True,
    ]
    assert [evaluator.setup_of(one).get("quantize") for one in candidates] == ["int8", None, None, "int8"]


def test_the_graphs_follow_changed_weights_and_adapters(by_default):
    from peft import LoraConfig, inject_adapter_in_model

    def near_float():
        found, expected = (features(one)["pooler_output"] for one in (by_default, engine_of(by_default.model)))
        assert 0 < error(found, expected) < 0.08
        return found

    before = near_float()
    by_default.model.model.vision_model.encoder.layers[0].mlp.fc2.weight.data.neg_()
    changed = near_float()
    inject_adapter_in_model(
        LoraConfig(target_modules=["fc2"], init_lora_weights=False, lora_alpha=64), by_default.model
    )
    assert error(changed, before) > 0.3 and error(adapted := features(by_default)["pooler_output"], changed) > 0.3
    assert torch.equal(adapted, features(engine_of(by_default.model))["pooler_output"])


def scored_in_int8(engine):
    return engine.answer(asking(1), pruning=MERGING, max_new_tokens=5, logprobs=True).logprobs


@pytest.fixture
def stored_files(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    return lambda: sorted(file for file in tmp_path.rglob("*") if file.is_file())


def test_graphs_are_kept_and_a_damaged_or_unwritable_store_costs_only_time(model, stored_files, monkeypatch):
    def answer():
        return scored_in_int8(engine_of(model, quantize="int8"))

    first, files = answer(), stored_files()
    with monkeypatch.context() as without_building:
        for name in ("compiled_encoder.encoder_graph", "step_weights.quantized"):
            without_building.setattr(f"leanvlm.models.kernels.openvino.{name}", lambda *_: pytest.fail("built again"))
        assert answer() == first and len(files) == 2
    for damage in (lambda _: b"", lambda whole: whole[:3000] + bytes(len(whole) - 3000), lambda _: bytes(4)):
        damaged = {file: damage(file.read_bytes()) for file in files}
        for file, own in damaged.items():
            file.write_bytes(own)
        assert answer() == first and all(file.read_bytes() != own for file, own in damaged.items())
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", files[0])
    assert answer() == first


def test_the_stored_steps_are_those_of_these_weights(model, stored_files):
    before, changed = scored_in_int8(engine_of(model, quantize="int8")), deepcopy(model)
    changed.get_decoder().layers[-1].mlp.down_proj.weight.data[3, 5] += 10  # the prefill never reads it
    assert scored_in_int8(engine_of(changed, quantize="int8")) != before and len(stored_files()) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_graph_writes_to_its_mapped_weights_which_a_release_would_undo(model, dtype, monkeypatch):
    released = {}
    monkeypatch.setattr(
        "leanvlm.models.kernels.openvino.store.Stored.release", lambda one: released.setdefault(one, one.data.copy())
    )
    scored_in_int8(engine_of(deepcopy(model).to(dtype), quantize="int8"))
    assert len(released) == 2 and all(np.array_equal(one.data, first) for one, first in released.items())


def test_an_engine_goes_on_when_its_files_are_deleted(model, stored_files):
    first = scored_in_int8(engine := engine_of(model, quantize="int8", cache_bytes=0))
    for file in stored_files():
        file.unlink()
    assert scored_in_int8(engine) == first == scored_in_int8(engine_of(model, quantize="int8"))


def test_released_bytes_leave_the_process_and_come_back(stored_files):
    from leanvlm.models.kernels.openvino.store import stored_once

    def resident():
        return sum(one.rss for one in psutil.Process().memory_maps() if one.path == str(*stored_files()))

    data = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    stored = stored_once(lambda: data, [])
    for _ in range(2):
        assert resident() == 0 and np.array_equal(stored.data, data) and resident() >= data.nbytes
        stored.release()


def test_the_converter_which_reports_usage_is_never_imported():
    code = "import sys, leanvlm.models.kernels.openvino.library; print(*sys.modules)"
    stand_in = "import sys; sys.modules['openvino_telemetry'] = None; "  # so that a failure sends nothing
    names = subprocess.run(
        [sys.executable, "-c", stand_in + code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "openvino.opset13" in names and not [name for name in names if name.startswith("openvino.tools.ovc")]


@pytest.mark.parametrize("stored_in", [torch.float32, torch.bfloat16, torch.float16])
def test_long_answers_move_to_the_graph_and_keep_the_stock_models_probabilities(model, stored_in, tmp_path):
    """Rows of several lengths run when it takes over, and others join later."""
    deepcopy(model).to(stored_in).save_pretrained(TOY.save(tmp_path))
    engine, asked = Engine(tmp_path, {"method": "auto"}), [asking(0), TEXT, asking(1), asking(2), TEXT]
    options = {"ignore_eos": True, "logprobs": True}
    limited = [{"messages": one, "max_new_tokens": 66 + 9 * index} for index, one in enumerate(asked)]
    with watched_passes() as passes:
        replies = engine.answer_batch(limited, 3, **options)
        again = engine.answer(limited[0], **options)
    prefills = 2 * (len(asked) + 1)  # at most
    assert TORCH_STEPS < len(passes) <= TORCH_STEPS + prefills and again.token_ids == replies[0].token_ids
    stock = AutoModelForImageTextToText.from_pretrained(TOY.save(tmp_path / "stock"), dtype=torch.float32)
    stock.load_state_dict(engine.model.state_dict())
    for one, reply in zip(asked, replies, strict=True):
        inputs, tokens = engine.inputs([engine.dialogue(one)]), torch.tensor(reply.token_ids)
        outputs = stock.generate(
            **inputs, max_new_tokens=len(tokens), eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
        expected = torch.cat(outputs.logits).log_softmax(1).max(1)
        assert torch.equal(tokens, expected.indices)
        found = torch.tensor([own.logprob for own in reply.logprobs])
        torch.testing.assert_close(found, expected.values, atol=2e-4, rtol=0)


def test_in_half_precision_a_long_answer_is_the_same_each_time(saved, monkeypatch):
    monkeypatch.setattr("leanvlm.runtime.loader.pick_dtype", lambda *_: torch.bfloat16)
    engine = Engine(saved, MERGING, max_new_tokens=50)
    with watched_passes() as passes:
        first, second = (engine.answer(asking(1), ignore_eos=True, logprobs=True) for _ in range(2))
    assert first.logprobs == second.logprobs and len(passes.steps) == 2 * TORCH_STEPS
    inputs = engine.inputs([engine.dialogue(asking(1))]).to(torch.bfloat16)
    inputs["input_ids"] = torch.hstack([inputs["input_ids"], torch.tensor([first.token_ids[:-1]])])
    del inputs["attention_mask"]
    expected = engine.model(**inputs).logits[0, -50:].float().log_softmax(1)[range(50), first.token_ids]
    assert error(torch.tensor([one.logprob for one in first.logprobs]), expected) < 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"pruning": NONE},
        {"dtype": "bfloat16"},
        {"device_map": "cpu"},
        {"pruning": {"method": "fastv", "pruning_loc": [0]}},
    ],
)
def test_the_stock_model_stages_and_what_the_caller_has_chosen_stay_in_torch(saved, options):
    engine = Engine(saved, **{"pruning": MERGING} | options)
    with watched_passes() as passes:
        engine.answer(asking(1), max_new_tokens=TORCH_STEPS + 4, ignore_eos=True)
    assert len(passes.steps) == TORCH_STEPS + 3


def test_the_graph_of_long_answers_follows_changed_weights(saved):
    def answer(engine):
        return engine.answer(asking(1), max_new_tokens=TORCH_STEPS + 8, ignore_eos=True).token_ids

    before = answer(engine := Engine(saved, MERGING))
    engine.model.get_decoder().layers[0].self_attn.v_proj.weight.data.neg_()
    assert before != answer(engine) == answer(engine_of(engine.model, pruning=MERGING))


@pytest.mark.parametrize("has_evidence", [True, False])
def test_int8_stands_for_a_recipe_only_where_it_has_evidence(saved, has_evidence, monkeypatch, capsys):
    engine = Engine(saved, {"method": "auto", "tower": {"lossless": True}}, quantize="int8", lazy=True)
    monkeypatch.setattr(type(engine.config), "keeps_score_in_int8", has_evidence)
    advise_on(engine)
    assert ("leanvlm tune" in capsys.readouterr().err) != has_evidence
