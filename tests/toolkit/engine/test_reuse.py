"""Drafts and the engine's caches save work, and change no answer."""

import pytest

from leanvlm import Engine
from leanvlm.engine.drafts import continuation
from tests.toolkit.requesting import asking
from tests.toy_families import only_on


def input_lengths(engine, monkeypatch):
    """Of each call of the language model from now on."""
    lengths, decoder = [], engine.model.get_decoder().layers[0].input_layernorm
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda states: lengths.append(states.shape[-2]) or forward(states))
    return lengths


@pytest.mark.slow(cases=14)
@pytest.mark.parametrize("method", ["none", "sparsevlm", "visionzip"])
def test_drafts_and_further_questions_give_the_plain_answers(checkpoint, method):
    engine = Engine(checkpoint, {"method": method}, dtype="float32", max_new_tokens=8)
    plain = Engine(engine.model, processor=engine.processor, cache_bytes=0, max_new_tokens=8)
    for question in ("w20 w21", "w30", "w31 w32 w33"):
        expected = plain.answer(asking(1, question))
        draft = None if question == "w30" else f"w40 {' '.join(expected.text.split()[:5])} w41 <image>"
        reply = engine.answer(asking(1, question), draft=draft)
        assert (reply.token_ids, reply.to_dict()) == (expected.token_ids, expected.to_dict())


@only_on("idefics3")
def test_a_further_question_runs_only_its_own_text(checkpoint, monkeypatch):
    engine = Engine(checkpoint, dtype="float32", max_new_tokens=1)
    lengths = input_lengths(engine, monkeypatch)
    engine.answer(asking(1))
    monkeypatch.setattr(engine, "inputs", lambda *_: pytest.fail("processed"))
    engine.answer(asking(1, "w30 w31 w32"))
    assert lengths[0] > 30 and lengths[1:] == [4, 5]  # each question, with the words around it


def test_a_right_draft_saves_steps_and_a_stop_string_still_ends_it(llava, monkeypatch):
    engine = Engine(llava, {"method": "none"}, dtype="float32", max_new_tokens=24)
    expected, lengths = engine.answer(asking(0)), input_lengths(engine, monkeypatch)
    assert engine.answer(asking(0), draft=expected.text).token_ids == expected.token_ids
    assert len(lengths) < 16
    stop = " ".join(expected.text.split()[9:12])
    assert engine.answer(asking(0), draft=expected.text, stop=stop).text == expected.text.partition(stop)[0].strip()


@pytest.mark.parametrize(
    ("answer", "draft", "expected"),
    [
        ([], [1, 2], []),
        ([1], [1, 2], []),
        ([1, 2], [1, 2, 3, 4, 5], [3, 4]),
        ([1, 2], [1, 2, 3], [3]),
        ([1, 2, 6, 7, 1, 2], [1, 2, 3, 4], [6, 7]),
        ([9, 1, 2, 6, 7, 8, 1, 2], [8, 1, 2, 3, 4, 5, 6], [3, 4, 5]),
    ],
)
def test_the_longest_and_then_the_last_match_is_continued(answer, draft, expected):
    assert continuation(answer, draft) == expected
