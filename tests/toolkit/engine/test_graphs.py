"""With `compile`, the engine's loop gives the tokens that it gives without."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from leanvlm import Engine, InputError
from leanvlm.engine.warming_up import warm_up
from tests.compiling import counting_config, taping
from tests.toolkit.engine.test_loop import TEXT, TOKEN_METHODS, add, assert_as_generate, engine_of, finish, generated
from tests.toolkit.requesting import asking
from tests.toy_families import only_on
from tests.toys import LlavaToy


@only_on("llava", "idefics3", "qwen3_vl")
def test_recorded_steps_serve_rows_that_join_and_leave(toy, monkeypatch):
    engine = engine_of(toy)
    engine.compile = True
    with taping(monkeypatch) as replays, ThreadPoolExecutor(1) as thread:
        thread.submit(assert_as_generate, engine, TOKEN_METHODS).result()
    assert len({*replays}) > 2


def test_rows_outgrow_their_slots_and_take_drafts(monkeypatch):
    engine = engine_of(LlavaToy(depth=3), {"method": "fastv", "pruning_loc": [0]})
    asked = [(asking(0, "w20 " * 212), 14), (TEXT, 3), (asking(1), 20)]
    expected = [generated(engine, *one) for one in asked]
    engine.compile = True
    with taping(monkeypatch):
        drafts = [engine.processor.decode(ids) for ids in expected]
        completions = [add(engine, x, max_new_tokens=n, draft=own) for (x, n), own in zip(asked, drafts, strict=True)]
        finish(engine)
    assert [one.token_ids for one in completions] == expected
    assert completions[0].prompt_tokens < 256 < completions[0].prompt_tokens + 14


def test_an_overflow_does_not_reach_the_next_request(monkeypatch):
    engine = engine_of(LlavaToy(depth=3), {"method": "none"})
    expected, embeddings = generated(engine, TEXT, 4), engine.model.get_input_embeddings().weight
    engine.compile, embeddings[77] = True, torch.inf
    with taping(monkeypatch):
        engine.answer([{"role": "user", "content": "w77 " * 30}], max_new_tokens=3)
        assert engine.answer(TEXT, max_new_tokens=4).token_ids == expected


@pytest.mark.compiles
@pytest.mark.slow(cases=1)
def test_after_warming_up_requests_need_no_new_graph():
    engine, (config, graphs) = engine_of(LlavaToy(depth=4), {"method": "fastv"}), counting_config()
    engine.compile = config
    warm_up(engine, 4)
    count, asked = len(graphs), [asking(0, "w20 " * 90), TEXT, asking(1, "w21 w22")]
    replies = engine.answer_batch(asked, max_new_tokens=5)
    assert [one.token_ids for one in replies] == [generated(engine, one, 5) for one in asked]
    assert 0 < count == len(graphs)


def test_by_default_only_long_answers_on_an_accelerator_wait_for_the_compiler(monkeypatch):
    engine = engine_of(LlavaToy(depth=2), {"method": "none"})
    ends = generated(engine, TEXT, 5)[-1:]

    def is_compiled(tokens):
        with taping(monkeypatch) as replays:
            engine.answer(TEXT, max_new_tokens=tokens, eos_token_id=ends)
        return bool(replays)

    assert not is_compiled(512)
    monkeypatch.setattr("leanvlm.engine.kernel_choice.gains_by_compiling", lambda _: True)
    assert is_compiled(512) and not is_compiled(511)
    engine.compile = False
    assert not is_compiled(512)


@only_on("llava")
@pytest.mark.parametrize("options", [{"compile": "yes"}, {"compile": True, "quantize": "int8"}], ids=str)
def test_what_cannot_compile_is_refused(checkpoint, options):
    with pytest.raises(InputError, match="compile"):
        Engine(checkpoint, **options)
