"""Runs that were begun under other defaults. Each row of tests/released/auto.jsonl was written by its release."""

import json
from hashlib import sha256
from pathlib import Path

import pytest

from leanvlm.runtime.pruning_choice import resumed_settings
from leanvlm.storage.files import short_digest
from leanvlm.utils.migrations import as_hashed, upgraded_answers
from tests.toolkit.requesting import batch_command, read_lines, requests, write_lines
from tests.toy_families import TOYS
from tests.toys import RETILED, Idefics3Toy

ROWS = read_lines(Path(__file__).parents[1] / "released" / "auto.jsonl")


@pytest.fixture
def ask(cli, here, with_evidence):
    Idefics3Toy(tower_spread=0.2).save(here / "stock")

    def run(count, *flags, out="answers.jsonl"):
        write_lines(requests(count))
        return cli(*batch_command("stock", *flags, out=out))

    return run


def test_each_released_auto_is_found_from_its_digest(with_evidence):
    for row in ROWS:
        config = TOYS[row["family"]]().lean().config
        digest = sha256(json.dumps(row["stored"], sort_keys=True).encode()).hexdigest()[:16]
        asked = config.pruning_settings({"method": "auto"})
        (answer,) = upgraded_answers([{"format": 1, "made_from": {"pruning": digest}}], asked.to_dict(), [])
        assert as_hashed(resumed_settings(config, answer["made_from"]["settings"], asked).to_dict()) == row["stored"], (
            row
        )


def test_a_file_with_only_a_digest_is_finished_with_its_recipe_and_then_stores_it(ask):
    ask(3, "--pruning", json.dumps(RETILED), out="whole.jsonl")
    whole, (begun, *_) = read_lines("whole.jsonl"), read_lines("whole.jsonl")
    begun["made_from"]["pruning"] = short_digest(as_hashed(begun["made_from"].pop("settings")))
    write_lines([begun | {"format": 1}], "answers.jsonl")
    status, out, err = ask(3)
    assert (status, json.loads(out)["earlier"], "begun with other defaults" in err) == (0, 1, True)
    assert read_lines() == whole
    assert whole[0]["made_from"]["settings"]["tower"]["scene_tiles"] == 2
    assert "other defaults" not in ask(1, out="new.jsonl")[2]
    assert read_lines("new.jsonl")[0]["made_from"]["settings"]["tower"]["keep_marks"]


def test_settings_that_are_asked_for_never_give_way_to_stored_ones(ask):
    ask(1, "--pruning", json.dumps(RETILED))
    before = read_lines()
    for flags in (("--method", "none"), ("--pruning", '{"method": "auto", "tower": {"merge_below": 0.5}}')):
        assert (ask(2, *flags)[0], read_lines()) == (2, before)


@pytest.mark.parametrize(("begun", "expected"), [((), None), (("--quantize", "int8"), "int8")])
def test_int8_is_no_default_but_a_file_is_finished_as_it_was_begun(ask, begun, expected):
    ask(1, *begun)
    assert json.loads(ask(2)[1])["earlier"] == 1
    assert [line["made_from"].get("quantize") for line in read_lines()] == [expected] * 2
