"""Metrics, files of questions, and intervals."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from leanvlm.evaluation.metrics import METRICS, same_reply
from leanvlm.evaluation.questions import read_questions, spread_sample
from leanvlm.evaluation.scoreboard import paired_share, speed

GOOD = {"id": "a", "image": "my photos/é.png", "question": "Où?", "answers": ["30.90"], "metric": "relaxed"}


@pytest.fixture
def write(tmp_path):
    (tmp_path / "my photos").mkdir()
    for index, name in enumerate(["é", "b", "c"]):
        Image.new("L", (4, 4), index).save(tmp_path / "my photos" / f"{name}.png")

    def write(*lines, encoding="utf-8", end="\n"):
        text = end.join(line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
        (tmp_path / "questions.jsonl").write_bytes(text.encode(encoding))
        return [tmp_path / "questions.jsonl"]

    return write


@pytest.mark.parametrize(
    ("metric", "reply", "answer", "right"),
    [
        ("yesno", " Yes.", "yes", True),
        ("yesno", "No, yes", "yes", False),
        ("yesno", "I know nothing", "no", False),
        ("yesno", "There is no dog", "No", True),
        ("contains", "RM 30.90.", "30.90", True),
        ("contains", "RM30,90", "30.90", True),
        ("contains", "130.90", "30.90", False),
        ("contains", "1,130.90", "130.90", False),
        ("contains", "30.901", "30.90", False),
        ("contains", "3090", "30.90", False),
        ("contains", "5.25", "5", False),
        ("contains", "01/03/18 5:23", "01-03-18", True),
        ("contains", "Mr DIY (M)", "MR D.I.Y.", True),
        ("contains", "anything", "?", False),
        ("relaxed", "6 536.", "6536", True),
        ("relaxed", "6,536", "6536", True),
        ("relaxed", "53%", "53", True),
        ("relaxed", "$105", "100", True),
        ("relaxed", "105.1", "100", False),
        ("relaxed", "-3", "3", False),
        ("relaxed", ".5", "0.5", True),
        ("relaxed", "0", "0", True),
        ("relaxed", "asml.", "ASML", True),
        ("relaxed", "ASML Holding", "ASML", False),
        ("relaxed", "", "0", False),
    ],
)
def test_metrics(metric, reply, answer, right):
    assert METRICS[metric].is_right(reply, answer) is right


def test_agreement_ignores_spelling_but_not_value():
    assert same_reply("53.", "53") and same_reply("ABC Ho Trading", "abc ho trading.")
    assert not same_reply("5.3", "53") and not same_reply("53", "54")


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_as_people_save_them(write, encoding, end):
    clean = read_questions(write(GOOD))
    windows = {**GOOD, "image": "my photos\\é.png", "note": "mine"}
    assert read_questions(write(windows, " ", "", encoding=encoding, end=end)) == clean
    assert clean[0].prompt.endswith("Question: Où?\nShort answer:")


def test_a_number_keeps_its_spelling(write):
    (question,) = read_questions(write('{"image": "my photos/b.png", "question": "{x}\u2028?", "answers": 30.90}'))
    assert (question.answers, question.metric, question.id) == (("30.90",), "contains", "questions:1")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"image": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not an object"),
        ({**GOOD, "image": "absent.png"}, "no image file"),
        ({**GOOD, "image": "questions.jsonl"}, "not an image"),
        ({**GOOD, "metric": "exact"}, "unknown metric 'exact'"),
        ({**GOOD, "metric": ["yesno"]}, "unknown metric"),
        ({**GOOD, "metric": "yesno"}, "needs the answer yes or no"),
        ({**GOOD, "metric": "words", "answers": ["no"]}, "Use 'contains' for short answers"),
        ({**GOOD, "question": " "}, "'question' is missing"),
        ({**GOOD, "answers": [None]}, "answers must be"),
        ({"image": GOOD["image"], "question": "?", "anwers": "1"}, "Did you mean 'answers'"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named(write, line, reason):
    with pytest.raises(ValueError, match=rf"questions\.jsonl, line 3: .*{re.escape(reason)}"):
        read_questions(write(GOOD, "", line))


def test_a_bad_file_is_named(write):
    with pytest.raises(ValueError, match="line 2: this is not UTF-8"):
        read_questions(write("", GOOD, encoding="latin-1"))
    with pytest.raises(ValueError, match="has no questions"):
        read_questions(write(""))


def test_a_sample_takes_different_images_first(write):
    lines = [{**GOOD, "id": f"{name}{turn}", "image": f"my photos/{name}.png"} for name in "ébc" for turn in range(4)]
    questions = read_questions(write(*lines))
    assert sorted(question.id[0] for question in spread_sample(questions, 3)) == sorted("ébc")
    assert set(spread_sample(questions, 99)) == set(questions)


def test_the_interval_covers_the_true_share():
    random, covered = np.random.default_rng(0), 0
    for _ in range(60):
        stock = random.random(150) < 0.7
        ours = np.where(stock, random.random(150) < 0.85, random.random(150) < 0.1)
        share = paired_share(ours.tolist(), stock.tolist(), list(range(150)))
        covered += share["low"] <= (0.7 * 0.85 + 0.3 * 0.1) / 0.7 <= share["high"]
        assert share["high"] - share["low"] < 0.25
    assert covered >= 53


def test_the_interval_is_paired_and_counts_images():
    def low(ours, stock, images):
        return paired_share(ours, stock, images)["low"]

    scores = [1, 0] * 200
    assert low(scores, scores, range(400)) > 0.98 > low(scores[::-1], scores, range(400))
    assert low([1] * 4, [1] * 4, range(4)) < 0.8
    ours = [0] * 40 + [1] * 360
    assert low(ours, [1] * 400, [index // 40 for index in range(400)]) < low(ours, [1] * 400, range(400)) - 0.1
    assert paired_share([1], [0], ["a"]) is None


def test_the_speedup_is_that_of_the_total_time():
    assert speed([1, 4], [10, 10]) == {"timed": 2, "seconds": 2.5, "speedup": {"value": 4, "min": 2.5, "max": 10}}
