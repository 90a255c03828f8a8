"""Methods whose defaults changed after release ad61d2e, which wrote tests/released/methods.jsonl."""

import json
from pathlib import Path

import pytest
import torch

import leanvlm
from leanvlm.cli.main import main
from leanvlm.runtime.pruning_choice import named_settings, resumed_settings
from leanvlm.storage.files import short_digest
from leanvlm.utils.migrations import as_hashed, upgraded, upgraded_answers
from tests.models.pruning.published_cases import inputs, model
from tests.toy_families import TOYS
from tests.toys import SAMPLE_IMAGE, LlavaToy, assert_close

RELEASED = Path(__file__).parents[2] / "released"
ROWS = [json.loads(line) for line in (RELEASED / "methods.jsonl").read_text().splitlines()]


def opened(row):
    return upgraded("settings", {"format": 1, "pruning": row["stored"]}, "a file")["pruning"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(map(str, row["request"].values())))
def test_stored_settings_keep_their_digest_and_their_logits(row):
    config = model().config
    assert as_hashed(config.pruning_settings(opened(row)).to_dict()) == row["stored"]
    assert_close(model()(**inputs(), pruning=opened(row)).logits[0, -1, :6], torch.tensor(row["logits"]))
    asked = config.pruning_settings(row["request"])
    (answer,) = upgraded_answers(
        [{"format": 1, "made_from": {"pruning": short_digest(row["stored"])}}], asked.to_dict(), []
    )
    assert resumed_settings(config, answer["made_from"]["settings"], asked).to_dict() == opened(row)


def test_answers_that_were_begun_with_the_released_variant_are_finished_with_it(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    LlavaToy().save(Path("stock"))

    def ask(count, *flags):
        lines = (json.dumps({"image": str(SAMPLE_IMAGE), "question": f"w2{index}"}) for index in range(count))
        Path("requests.jsonl").write_text("\n".join(lines))
        shared = "ask", "--model", "stock", "--batch", "requests.jsonl", "--out", "a.jsonl", "--max-new-tokens", "2"
        assert main([*shared, *flags, "--dtype", "float32", "--json"]) == 0
        result = json.loads(capfd.readouterr().out)
        return result["earlier"], result["answered"]

    stored = "--pruning", json.dumps(opened(ROWS[0]))
    assert [ask(1, *stored), ask(2, "--method", "visionzip"), ask(2, *stored)] == [(0, 1), (1, 1), (2, 0)]


def test_variants_have_names_of_their_own():
    config = model().config
    settings = [config.pruning_settings(own) for row in (ROWS[0], ROWS[3]) for own in (row["request"], opened(row))]
    assert [*named_settings(config, settings)] == [
        "visionzip",
        "visionzip as_published=False renumber_positions=False",
        "sparsevlm 96",
        "sparsevlm 96 use_preset=False",
    ]


def test_a_default_yields_where_the_model_cannot_follow_it():
    qwen, pages = TOYS["qwen3_vl"]().lean().config, leanvlm.ChunkedImageConfig.from_pretrained(RELEASED / "retriever")
    assert qwen.pruning_settings(leanvlm.VisionZip()) == leanvlm.VisionZip(renumber_positions=False, as_published=True)
    assert [pages.pruning_settings(row["request"]).to_dict() for row in ROWS[:2]] == [*map(opened, ROWS[:2])]
    with pytest.raises(ValueError, match="Leave out renumber_positions"):
        qwen.pruning_settings(leanvlm.DivPrune(renumber_positions=True))
    with pytest.raises(ValueError, match="Leave out as_published"):
        pages.pruning_settings(leanvlm.VisionZip(as_published=True))
