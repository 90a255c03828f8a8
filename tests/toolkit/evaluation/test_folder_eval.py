"""`eval` and `tune` on images without labels, and what they say beforehand."""

import json
from pathlib import Path

import pytest

import leanvlm
from leanvlm.cli.eval_report import side_by_side
from leanvlm.evaluation import forecast
from leanvlm.evaluation.folder_questions import folder_questions
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.scoreboard import paired_share
from tests.toolkit.requesting import asking, model_flags, picture, save_pdf


@pytest.fixture
def scans(here):
    Path("scans/deeper").mkdir(parents=True)
    for seed, name in enumerate(("a.png", "b.PNG", "deeper/c.png")):
        picture(seed).save(f"scans/{name}")
    Path("scans/notes.txt").write_text("no image")
    return Path("scans")


@pytest.fixture
def run(cli, llava, scans):
    flags = "--question", "w20 w21", "--metric", "words", "--timed", 1, *model_flags(llava)
    return lambda command, *more: cli(command, scans, *flags, *more)


def test_replies_are_compared_and_none_is_called_right(run, llava):
    status, out, err = run("eval", "--method", "none", "fastv", "--keep", 0.2)
    assert status == 0 and "3 questions are too few" in err and "this will take about" in err
    assert "Right" not in out and "Same as stock" in out and "none: every reply is the stock model's" in out
    engine = leanvlm.Engine(llava, dtype="float32", max_new_tokens=4)
    replies = (engine.answer(asking(0), pruning=one) for one in (leanvlm.NoPruning(), leanvlm.FastV(keep=0.2)))
    stock, pruned = (engine.processor.decode(reply.token_ids, skip_special_tokens=True) for reply in replies)
    (row,) = (line for line in out.splitlines() if "a.png" in line)
    assert [cell.strip() for cell in row.split("|")[2:4]] == [stock, pruned]
    _, out, err = run("eval", "--method", "none", "--json")
    assert "stored already" in err
    assert [(one["right"], one["score"], one["agreement"]) for one in json.loads(out)["results"]] == [
        (None, None, 1)
    ] * 2


def test_tune_takes_a_folder_and_says_the_same_first(run):
    status, _, err = run("tune", "--method", "none")
    assert status == 0 and "3 questions are too few" in err and "this will take up to about" in err


def test_each_page_gets_each_question_once(scans):
    save_pdf(scans / "report.pdf", ["one", "two"])
    questions = folder_questions([scans, scans / "a.png"], ["Total?", "Date?", "Total? "])
    assert (len(questions), len({one.id for one in questions}), len({one.image_digest for one in questions})) == (
        10,
        10,
        5,
    )
    assert len({one.read_image().tobytes() for one in questions if one.page}) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scans"], "add --question"),
        (["scans", "--question", " "], "--question is empty"),
        (["empty", "--question", "w20"], "no image or PDF"),
        (["scans", "cut.png", "--question", "w20"], "cut.png"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(cli, scans, words, message):
    Path("empty").mkdir()
    Path("cut.png").write_bytes((scans / "b.PNG").read_bytes()[:200])
    status, _, err = cli("eval", *words, "--model", "./absent")
    assert (status, message in err) == (2, True)


@pytest.mark.parametrize("target", [0.9, 0.98])
def test_the_questions_that_it_asks_for_do_confirm_the_target(target):
    def low(count):
        return paired_share([1] * count, [1] * count, [*map(str, range(count))])["low"]

    needed = forecast.questions_needed(target)
    assert low(int(0.7 * needed)) < target < low(int(1.3 * needed))
    assert ["too few" in forecast.sample_size_notice(needed, target, parts) for parts in (1, 2)] == [False, True]


def test_the_estimate_is_the_first_images_time_for_each_that_is_left(run, monkeypatch):
    monkeypatch.setattr(forecast, "perf_counter", iter([0, 600, 600, 720]).__next__)
    err = run("eval", "--method", "none", "--question", "w30")[2]
    assert "about 44 minutes" in err  # two more images of 12, and a first question of 10 to warm up and to time


def test_a_unit_beside_the_same_number_is_no_loss():
    agree = METRICS["contains"].agree
    assert agree("RM 64.15", "64.15") and agree("64.15.", "The total is 64.15")
    for other in ("64.16", "-64.15", "64.15 or 3", "RM"):
        assert not agree("64.15", other)
    assert not agree("5 kg", "5 lb") and not agree("red", "not red")


def test_long_replies_are_shown_where_they_part():
    assert side_by_side("a" * 200 + "589830", "a" * 200 + "568830") == [
        "…" + "a" * 14 + end for end in ("589830", "568830")
    ]
