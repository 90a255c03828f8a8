"""`full_resolution` and OpenAI's `detail`. The truth is the engine without pruning."""

import pytest

from leanvlm import Engine
from tests.toolkit.requesting import asking, picture
from tests.toys import RETILED, Idefics3Toy, tokenizer

TOY = Idefics3Toy(tower_spread=0.2)


def engine_with(pruning):
    return Engine(TOY.lean(pruning), processor=TOY.processor(tokenizer()), max_new_tokens=6)


@pytest.mark.parametrize("pruning", [RETILED, {"method": "downscale"}], ids=["retiled", "downscale"])
def test_high_detail_gets_the_stock_answer_beside_a_pruned_request(pruning, tmp_path):
    picture(0).save(path := tmp_path / "a.png")

    def with_detail(detail):
        part = {"type": "image_url", "image_url": {"url": str(path), "detail": detail}}
        return [{"role": "user", "content": [part, {"type": "text", "text": "w20 w21"}]}]

    engine, stock = engine_with(pruning), engine_with({"method": "none"}).answer(asking(0))
    usual, high = engine.answer_batch([with_detail("auto"), with_detail("high")])
    assert usual.report.tower_keep < 0.5 and usual.text != stock.text
    for reply in (high, engine.answer(asking(0), full_resolution=True)):
        assert (reply.text, reply.report.tower_keep, reply.report.keep) == (stock.text, 1, 1)
    assert "".join(engine.stream(with_detail("high"))) == stock.text


def test_the_stages_of_a_method_stay():
    report = engine_with(RETILED | {"keep": 0.5}).answer(asking(1), full_resolution=True).report
    assert (report.tower_keep, report.keep) == (1, pytest.approx(0.5, abs=0.02))


def test_it_is_true_or_false():
    with pytest.raises(ValueError, match="full_resolution is true or false"):
        engine_with(RETILED).answer(asking(1), full_resolution="yes")
