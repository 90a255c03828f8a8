"""The model for lmms-eval. That needs torchvision, so without it two of its classes are stood in for."""

import json
import subprocess
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from itertools import cycle
from pydoc import locate
from types import SimpleNamespace

import numpy as np
import pytest

import leanvlm
from leanvlm.processors.chat_inputs import chat_inputs
from tests.qwen_toys import page
from tests.toys import LlavaToy, answer_text

QUESTIONS = ["w20 w21", "w22", "w23 w24 w25"]
TASK = """
task: toy
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.pictures
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 4, temperature: 0}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture
def folder(tmp_path):
    return LlavaToy().save(tmp_path / "model")


def plain_answers(folder, pruning):
    model, processor, answers = leanvlm.load(folder, pruning), leanvlm.load_processor(folder), []
    for seed, question in enumerate(QUESTIONS):
        tokens = model.generate(**chat_inputs(processor, [([page(30, 30, seed)], question)]), max_new_tokens=4)
        answers.append(answer_text(processor, tokens[0, -4:]))
    return answers


@pytest.fixture
def model_class(monkeypatch):
    if not find_spec("lmms_eval"):
        manifest = SimpleNamespace(ModelManifest=lambda name, **paths: SimpleNamespace(model_id=name, **paths))
        monkeypatch.setitem(sys.modules, "lmms_eval.api.model", SimpleNamespace(lmms=object))
        monkeypatch.setitem(sys.modules, "lmms_eval.models.registry_v2", manifest)
    return locate(entry_points(group="lmms_eval.models")["leanvlm"].load()().simple_class_path)


def test_requests_get_the_answers_of_plain_calls(model_class, folder):
    model = model_class(str(folder), batch_size="2", device="cpu", dtype="float32", method="fastv", keep=0.4)
    model.task_dict, expected = {"toy": {"test": range(3)}}, plain_answers(folder, {"method": "fastv", "keep": 0.4})

    def ask(index, **options):
        where = lambda seed: [page(30, 30, seed)], index, "toy", "test"
        return SimpleNamespace(args=(f"<image>\n{QUESTIONS[index]}", {"max_new_tokens": 4, **options}, *where))

    requests = [*map(ask, range(3)), ask(0, until=[" "]), ask(0, max_new_tokens=2, temperature=0)]
    assert model.generate_until(requests) == [*expected, expected[0].split()[0], " ".join(expected[0].split()[:2])]
    assert expected != plain_answers(folder, {"method": "none"})
    with pytest.raises(ValueError, match="not both"):
        model_class(str(folder), pruning="pruning.json", keep=0.4)


def test_paths_of_images_and_the_default_stop(model_class, folder, tmp_path, monkeypatch):
    model = model_class(str(folder), device="cpu", dtype="float32", method="none")
    model.task_dict, path = {"toy": {"test": [0]}}, tmp_path / "a.PNG"
    page(30, 30).save(path)

    def answer(visual, **options):
        args = QUESTIONS[0], {"max_new_tokens": 4, **options}, lambda _: [visual], 0, "toy", "test"
        return model.generate_until([SimpleNamespace(args=args)])[0]

    expected = plain_answers(folder, {"method": "none"})[0]
    assert [answer(visual) for visual in (path, str(path), np.asarray(page(30, 30)))] == [expected] * 3
    for name, kind in (("a.mp4", "video"), ("a.wav", "audio")):
        with pytest.raises(ValueError, match=f"takes no {kind}"):
            answer(name)
    pieces = cycle(["Think.", "\n\n", "B", "\nQ: more"])
    monkeypatch.setattr("leanvlm.engine.answer_text.TextStream.step", lambda *_: next(pieces))
    assert answer(path, until=["\n\n"]) == "Think.\n\nB\nQ: more"
    assert answer(path, until=["\n\n", "Q:"]) == "Think.\n\nB"


@pytest.mark.skipif(not find_spec("lmms_eval"), reason="lmms-eval is not installed")
def test_its_command_scores_the_plain_answers_as_right(folder, tmp_path):
    answers = plain_answers(folder, {"method": "fastv", "keep": 0.4})
    lines = [{"image": f"{seed}.png", "question": QUESTIONS[seed], "answer": answers[seed]} for seed in range(3)]
    for seed in range(3):
        page(30, 30, seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "toy.yaml").write_text(TASK)
    (tmp_path / "utils.py").write_text("from PIL import Image\npictures = lambda doc: [Image.open(doc['image'])]")
    flags = ["--model", "leanvlm", "--model_args", "pretrained=model,method=fastv,keep=0.4,dtype=float32"]
    flags += ["--tasks", "toy", "--include_path", ".", "--batch_size", "2", "--output_path", "out"]
    subprocess.run([sys.executable, "-m", "lmms_eval", *flags], cwd=tmp_path, check=True)
    (results,) = (tmp_path / "out").rglob("*results.json")
    assert json.loads(results.read_text())["results"]["toy"]["exact_match,none"] == 1
