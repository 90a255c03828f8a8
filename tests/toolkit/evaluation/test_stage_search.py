"""How `tune` finds the layers and heads in which a model reads."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import BatchFeature

import leanvlm
from leanvlm.evaluation import evaluator, stage_search, tuning
from leanvlm.evaluation.attention_probe import last_token_attention
from leanvlm.evaluation.questions import Question, read_questions
from leanvlm.evaluation.stage_search import Stage, find_stage, possible_stages
from leanvlm.evaluation.timing import Candidate
from leanvlm.runtime.processes import ALONE
from tests.toolkit.evaluation.test_evaluation import picture
from tests.toolkit.watching import times_by
from tests.toy_families import only_on
from tests.toys import IMAGE, Idefics3Toy, LlavaToy, assert_close

DEPTH = 8


def test_the_probe_reads_the_stock_models_attention(toy):
    inputs, model = toy.inputs(toy.prompt()), toy.lean()
    attentions = toy.stock("eager")(**inputs, output_attentions=True).attentions
    expected = torch.cat(attentions)[:, :, -1, inputs["input_ids"][0] == IMAGE]
    assert_close(last_token_attention(model, BatchFeature(inputs)), expected)


def test_stages_follow_the_heads_that_depend_on_the_question():
    dependence = torch.full((DEPTH, 4), 0.05)
    dependence[3, [0, 2]], dependence[5, 1], dependence[5, 3], dependence[7] = 1.2, 0.7, 0.5, 1.0
    stages = possible_stages(dependence)
    assert {stage[:2] for stage in stages} == {(3, (0, 2)), (5, (1,))}  # nothing follows the last layer
    assert stages[:4] == [(3, (0, 2), 0.15), (3, (0, 2), 0.3), (3, (0, 2), 0.5), (5, (1,), 0.15)]
    assert stages[0].settings(DEPTH).plan(1000, DEPTH) == ((3, 150, 0, 0),)
    assert possible_stages(torch.zeros(DEPTH, 4)) == []


def reader(needed):
    """An evaluator whose model reads in head 1 of layer 4. Question n keeps its reply from budget `needed(n)` on."""
    asked = []

    def attention(question):
        values = torch.full((DEPTH, 4, 10), 0.01)
        values[4, 1, len(question.prompt) % 10] = 0.9
        return values

    def replies(candidates, questions):
        stock, one = candidates
        asked.extend((one.settings.keep, question.id) for question in questions)
        texts = ["1" if one.settings.keep >= needed(int(question.id)) else "2" for question in questions]
        return {stock.name: [{"text": "1"}] * len(texts), one.name: [{"text": text} for text in texts]}

    return SimpleNamespace(
        model=SimpleNamespace(config=LlavaToy().lean().config),
        processes=ALONE,
        stock=Candidate("stock", None),
        candidate=lambda name, settings: Candidate(name, None, settings),
        map=lambda questions, work, title: [*map(work, questions)],
        attention=attention,
        replies=replies,
        asked=asked,
    )


def one_for_each_image(prompts):
    """The answers favour the changed replies, so a search that read them would take the first stage."""
    return [Question(str(n), "set", "", None, str(n), prompts[n % len(prompts)], ("2",), "relaxed") for n in range(20)]


@pytest.mark.parametrize("prompts", [["a", "bb"], ["a"], stage_search.SPARE_PROMPTS[:1]], ids=str)
def test_the_cheapest_stage_that_keeps_the_replies_is_found(prompts):
    questions, needed = one_for_each_image(prompts), {5: 0.8, 6: 0.7}  # the stages keep 0.682, 0.738, 0.813 and 0.888
    fake = reader(lambda number: needed.get(number, 0))
    assert find_stage(fake, questions, 1) == (4, (1,), 0.5)
    assert [sum(keep == one for keep, _ in fake.asked) for one in (0.682, 0.738, 0.813)] == [8, 2, 20]
    assert find_stage(fake, questions, 0.95) == (4, (1,), 0.3)
    assert find_stage(reader(lambda _: 1), questions, 0.95) is None


def test_a_model_that_refuses_stages_is_not_measured():
    def refuse(settings):
        raise leanvlm.InputError("no stages")

    config = SimpleNamespace(text_config=LlavaToy().text_config(), pruning_settings=refuse)
    assert find_stage(SimpleNamespace(model=SimpleNamespace(config=config)), one_for_each_image(["a"]), 1) is None


def test_the_stage_is_offered_with_the_encoders_savings(with_evidence):
    stage, config = Stage(4, (1,), 0.5), Idefics3Toy().lean().config
    candidates = tuning.stage_candidates(config, stage)
    assert {replace(one, tower=None) for one in candidates} == {stage.settings(DEPTH)}
    of_auto = config.pruning_settings({"method": "auto"}).tower
    assert {None, of_auto, leanvlm.TowerSettings(merge_below=0.04)} <= {one.tower for one in candidates}


@only_on("idefics3", "megrezo", "qwen3_vl")
def test_tune_searches_on_one_half_and_resumes(cli, checkpoint, toy, tmp_path, monkeypatch):
    lines = [{"image": f"{seed}.png", "question": "?", "prompt": "w22 w23"} for seed in range(2)]
    for seed, line in enumerate(lines):
        picture(seed).save(tmp_path / line["image"])
    (file := tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, lines)))
    probed, probe, out = [], evaluator.Evaluator.attention, tmp_path / "p.json"
    monkeypatch.setattr(evaluator.Evaluator, "attention", lambda own, one: probed.append(one.image) or probe(own, one))
    monkeypatch.setattr(evaluator.Evaluator, "times", times_by(lambda one: 1 if "heads" in one.name else 2))
    monkeypatch.setattr("leanvlm.evaluation.questions.Question.agree", lambda *_: 1.0)  # whatever the toy replies
    monkeypatch.setattr(tuning, "verdict", lambda share, target: tuning.TOO_FEW)
    flags = "--model", checkpoint, "--max-new-tokens", 1, "--dtype", "float32", "--work", tmp_path / "work"
    first = json.loads(cli("tune", file, *flags, "--out", out, "--json")[1])
    (searched,), _ = tuning.split_questions(read_questions([file]))
    assert {*probed} == {searched.image}
    assert replace(leanvlm.read_pruning(out), tower=None) == leanvlm.SparseVLM(
        **{name: value for name, value in first["stage"]["pruning"].items() if name != "method"}
    )
    monkeypatch.delattr(evaluator, "last_token_attention")
    monkeypatch.delattr(leanvlm.Engine, "complete")
    assert f"after layer {first['stage']['layer']}," in cli("tune", file, *flags, "--out", out)[1]
