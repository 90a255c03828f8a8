"""What users have stored. tests/released/ was written by ad61d2e, and its subfolder a925db8/ by that.

The two repositories there lack their shipped code, which `leanvlm.load` never runs.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from leanvlm.cli.main import main
from leanvlm.utils.migrations import as_hashed
from tests.toolkit.requesting import read_lines
from tests.toys import Idefics3Toy, assert_close


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released"))

    def command(*words):
        assert main([*words, "--dtype", "float32", "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return command


def expected(name, folder="."):
    return json.loads(Path(folder, "expected.json").read_text())[name]


def test_a_repository_gives_the_same_answer(run):
    result = run("ask", "pages/2.png", "w20 w21", "--model", "model", "--max-new-tokens", "4")
    result["pruning"] = as_hashed(result["pruning"])
    assert {name: result[name] for name in expected("ask")} == expected("ask")


def test_an_answer_file_resumes_and_a_settings_file_gives_its_answers(run):
    stored = [line["answer"] for line in read_lines()]
    flags = "--batch", "requests.jsonl", "--model", "model", "--pruning", "pruning.json", "--max-new-tokens", "4"
    assert run("ask", *flags, "--out", "answers.jsonl")["earlier"] == 2
    assert run("ask", *flags, "--out", "again.jsonl")["answered"] == 2
    assert [[line["answer"] for line in read_lines(name)] for name in ("answers.jsonl", "again.jsonl")] == [stored] * 2


def test_an_index_is_up_to_date_and_finds_the_same(run):
    assert run("index", "pages", "--out", "index")["unchanged"] == 2
    for hit, stored in zip(run("search", "index", "a b")["hits"], expected("search"), strict=True):
        assert (Path(hit["file"]).name, hit["band"], hit["box"]) == (stored["file"], stored["band"], stored["box"])
        assert hit["score"] == pytest.approx(stored["score"], abs=0.01)  # of a query that is rounded to int8


def test_a_config_of_a925db8_gives_the_same_answer(run):
    shutil.copy("a925db8/config.json", "model")
    result, stored = (
        run("ask", "pages/2.png", "w20 w21", "--model", "model", "--max-new-tokens", "4"),
        expected("ask", "a925db8"),
    )
    assert ({name: result[name] for name in stored}, result["pruning"]["as_published"]) == (stored, False)
    AutoConfig.from_pretrained("model").save_pretrained("again")
    saved = json.loads(Path("again/config.json").read_text())
    assert (saved["leanvlm_format"], saved["pruning"]) == (2, result["pruning"])


def test_answers_of_a925db8_are_upgraded_and_its_settings_file_gives_them_again(run):
    stored = [line["answer"] for line in read_lines("a925db8/answers.jsonl")]
    flags = "--batch", "a925db8/requests.jsonl", "--model", "model", "--pruning", "a925db8/pruning.json"
    assert run("ask", *flags, "--max-new-tokens", "4", "--out", "a925db8/answers.jsonl")["earlier"] == 5
    run("ask", *flags, "--max-new-tokens", "4", "--out", "again.jsonl")
    assert read_lines("a925db8/answers.jsonl") == read_lines("again.jsonl")
    assert [line["answer"] for line in read_lines("again.jsonl")] == stored


def test_a_table_of_a925db8_resumes(run):
    table, questions = Path("a925db8/table.csv"), ("--question", "w20", "--question", "w21 w22")
    stored, flags = table.read_bytes(), ("--model", "model", "--method", "pyramiddrop", "--max-new-tokens", "4")
    assert (run("ask", "pages", *questions, *flags, "--out", str(table))["earlier"], table.read_bytes()) == (4, stored)


def test_an_index_of_a925db8_is_up_to_date_and_finds_the_same(run):
    assert run("index", "pages", "--out", "a925db8/index", "--method", "visionzip")["unchanged"] == 2
    for hit, stored in zip(run("search", "a925db8/index", "a b")["hits"], expected("search", "a925db8"), strict=True):
        assert (hit["band"], hit["score"]) == (stored["band"], pytest.approx(stored["score"], abs=0.01))


@pytest.mark.parametrize("release", [".", "a925db8"])
def test_a_bench_journal_resumes_on_its_own_machine(run, release):
    flags = (
        "bench",
        "--model",
        "model",
        "--question",
        "w20",
        "--rounds",
        "1",
        "--new-tokens",
        "1",
        "--method",
        "visionzip",
    )
    here, journal = run(*flags), Path(release, "bench.json")
    stored = json.loads(journal.read_text())
    stored["setup"] |= {name: here[name] for name in ("hardware", "versions")}
    journal.write_text(json.dumps(stored))
    seconds = run(*flags, "--journal", str(journal))["results"][1]["seconds"]["tower"]["median"]
    assert (seconds, json.loads(journal.read_text())["format"]) == (
        stored["results"]["round 1"]["visionzip"]["tower"],
        2,
    )


def test_encode_images():
    toy = Idefics3Toy()
    model, inputs = toy.lean({"method": "visionzip"}), toy.inputs(toy.prompt())
    ids, settings = inputs["input_ids"], model.config.pruning_settings()
    images = model.model.encode_images(ids, ids == model.config.image_token_id, settings, inputs["pixel_values"])
    assert_close(model(ids, mm_encoder_outputs={"image": images}).logits, model(**inputs).logits)


RELEASED_AUTO = '{"method": "auto", "tower": {"detail_loss": 0.025, "merge_below": 0.04, "merge_scenes_below": 0.3}}'


@pytest.mark.parametrize("out", ["begun.jsonl", "begun.csv"])
def test_answers_that_were_begun_with_the_released_auto_are_finished_with_it(run, out):
    Idefics3Toy().save(Path("stock"))
    flags = "ask", "--model", "stock", "--max-new-tokens", "4", "--out", out, "--batch"
    Path("first.jsonl").write_text(Path("requests.jsonl").read_text().splitlines()[0])
    run(*flags, "first.jsonl", "--pruning", RELEASED_AUTO)
    result = run(*flags, "requests.jsonl")
    assert (result["earlier"], result["answered"]) == (1, 1)
    assert run(*flags, "requests.jsonl", "--pruning", RELEASED_AUTO)["earlier"] == 2


def test_a_journal_that_was_begun_with_the_released_auto_is_finished_with_it(run):
    flags = "bench", "--shape", "smolvlm-tiny", "--rounds", "1", "--new-tokens", "1", "--journal", "journal.json"
    begun = run(*flags, "--pruning", RELEASED_AUTO)
    assert run(*flags, "--method", "auto")["results"][1]["seconds"] == begun["results"][1]["seconds"]


def test_a_journal_that_was_begun_with_the_released_divprune_is_finished_with_it(run):
    flags = "bench", "--shape", "smolvlm-tiny", "--rounds", "1", "--new-tokens", "1", "--journal", "journal.json"
    stored = '{"method": "divprune", "renumber_positions": false}'
    seconds = run(*flags, "--pruning", stored)["results"][1]["seconds"]
    journal = Path("journal.json")
    journal.write_text(journal.read_text().replace("divprune renumber_positions=False", "divprune"))  # its name then
    for request in (("--method", "divprune"), ("--pruning", stored)):
        assert run(*flags, *request)["results"][1]["seconds"] == seconds
