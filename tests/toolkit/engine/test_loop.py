"""Requests join and leave the running batch, and each gets what it gets alone."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

from leanvlm import Completion, Engine, InputError, RequestOptions
from leanvlm.models.pruning.methods import METHODS
from tests.device_maps import dispatched, split_at, units
from tests.simulated_devices import FIRST, SECOND, simulation
from tests.toolkit.engine.test_request_options import SCHEMA
from tests.toolkit.launching import PATIENCE
from tests.toolkit.requesting import asking
from tests.toy_families import HYBRIDS, TOYS, only_on
from tests.toys import RETILED, LlavaToy, tokenizer

TEXT = [{"role": "user", "content": "w40 w41"}]
CONVERSATIONS = [asking(1, "w30"), TEXT, asking(0, "w20 w21 w22 w23"), asking(2)]
TOKEN_METHODS = [{"method": name} for name in METHODS if name not in ("downscale", "pixelprune")]


def engine_of(toy, pruning=None, attention="sdpa"):
    return Engine(toy.lean(pruning, attention), processor=toy.processor(tokenizer(toy.image_token)))


def generated(engine, messages, tokens, **options):
    """By transformers' own loop, from the pixels."""
    inputs = engine.inputs([engine.dialogue(messages)])
    return engine.model.generate(**inputs, max_new_tokens=tokens, **options)[0, -tokens:].tolist()


def add(engine, messages, on_text=None, **options):
    completion = Completion(RequestOptions.read(options), on_text)
    engine.add_request(engine.dialogue(messages), completion)
    return completion


def finish(engine):
    while engine.step():
        pass


def assert_as_generate(engine, settings):
    """Requests of unlike lengths join one after another, and leave in another order."""
    asked = [(CONVERSATIONS[row % 4], (9, 3, 6)[row % 3], own) for row, own in enumerate(settings)]
    completions = [add(engine, messages, max_new_tokens=tokens, pruning=own) for messages, tokens, own in asked]
    finish(engine)
    assert [one.fault for one in completions] == [None] * len(asked)
    expected = [generated(engine, messages, tokens, pruning=own) for messages, tokens, own in asked]
    assert [one.token_ids for one in completions] == expected


@pytest.mark.every_family
def test_rows_of_every_family_and_unlike_methods_share_a_batch(toy, checkpoint):
    names = ["none", "visionzip", "divprune", "auto"] + ([] if toy.family in HYBRIDS else ["pyramiddrop", "fastv"])
    assert_as_generate(Engine(checkpoint), [{"method": name} for name in names[::-1]])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_every_method_shares_a_batch(attention):
    renumbered = [{"method": name, "renumber_positions": True} for name in ("sparsevlm", "random")]
    assert_as_generate(engine_of(LlavaToy(), attention=attention), [*TOKEN_METHODS, *renumbered])


def test_tiles_that_are_left_out_share_a_batch():
    fewer = {"tower": {"tiles": 2}}
    settings = [RETILED, {"method": "none"}, {"method": "fastv", **fewer}, {"method": "divprune", **fewer}]
    assert_as_generate(engine_of(TOYS["idefics3"]()), settings)


def test_200_requests_at_random_times_get_what_each_gets_alone(speller):
    engine, chance = Engine(speller, {"method": "none"}), random.Random(0)
    alone = Engine(engine.model, processor=engine.processor, cache_bytes=0)

    def request(seed):
        options = [
            {},
            {"temperature": 1.5, "seed": seed},
            {"schema": SCHEMA, "top_k": 5, "seed": seed},
            {"frequency_penalty": 1, "stop": "a"},
        ][seed % 4]
        limit = {"max_new_tokens": chance.randint(1, 12), "pruning": chance.choice(TOKEN_METHODS)}
        return (asking(seed, "ab " * chance.randint(1, 9)) if seed % 5 else TEXT), options | limit

    requests = [*map(request, range(40))]
    expected = [alone.answer(messages, **options) for messages, options in requests]
    arrivals, completions, sizes = [chance.randrange(len(requests)) for _ in range(200)], [], set()
    for index in arrivals:
        messages, options = requests[index]
        completions.append(add(engine, messages, **options, draft=chance.choice([None, expected[index].text])))
        for _ in range(chance.choice([0, 0, 1, 3])):
            engine.step()
            sizes.add(len(engine.scheduler.running))
    finish(engine)
    assert [one.token_ids for one in completions] == [expected[index].token_ids for index in arrivals]
    assert max(sizes) > 4


def test_a_short_request_waits_for_its_own_prefill_alone_and_is_not_computed_once_done(passes):
    engine = engine_of(LlavaToy(), {"method": "none"})
    long = add(engine, asking(0), max_new_tokens=20)
    for _ in range(5):
        engine.step()
    short = add(engine, TEXT, max_new_tokens=4)
    passes.clear()
    for _ in range(3):
        engine.step()
    assert (short.finish_reason, long.is_done) == ("length", False)
    finish(engine)
    assert passes == [(1, short.prompt_tokens)] + [(2, 1)] * 3 + [(1, 1)] * 11


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "seed": 1}], ids=["greedy", "sampled"])
def test_each_row_has_its_own_drafts(passes, options):
    engine, options = engine_of(LlavaToy(), {"method": "fastv"}), options | {"max_new_tokens": 30}
    expected = [engine.answer(messages, **options) for messages in CONVERSATIONS[:3]]
    drafts = [expected[0].text, expected[1].text, " ".join(expected[2].text.split()[:12] + ["w50"] * 9)]
    passes.clear()
    completions = [add(engine, one, draft=draft, **options) for one, draft in zip(CONVERSATIONS, drafts, strict=False)]
    while not (completions[0].is_done and completions[1].is_done):
        engine.step()
    assert len(passes) < 20 and any(rows == 3 and width > 1 for rows, width in passes)
    finish(engine)
    assert [one.token_ids for one in completions] == [one.token_ids for one in expected]


@only_on("llava", "qwen3_5")
@pytest.mark.parametrize("fault", [MemoryError, KeyError])
def test_after_a_failed_step_each_answer_goes_on_where_it_was(toy, checkpoint, fault):
    engine, steps = Engine(checkpoint, {"method": "visionzip"}), iter(range(9, -99, -1))
    options = [{"max_new_tokens": 9, "temperature": 2, "seed": seed} for seed in range(4)]
    expected = [engine.answer(messages, **own).text for messages, own in zip(CONVERSATIONS, options, strict=True)]

    def fail_once(*_):
        if next(steps) == 0:
            raise fault

    pieces = [[] for _ in options]
    for messages, own, heard in zip(CONVERSATIONS, options, pieces, strict=True):
        add(engine, messages, heard.append, **own)
    with engine.model.get_decoder().norm.register_forward_hook(fail_once):
        finish(engine)
    assert (["".join(own) for own in pieces], next(steps) < 0) == (expected, True)


def test_a_callback_that_fails_costs_only_its_own_request():
    engine = engine_of(LlavaToy())
    good = add(engine, TEXT, max_new_tokens=6)
    bad = add(engine, asking(0), lambda _: engine.answer(TEXT), max_new_tokens=6)
    finish(engine)
    assert (good.token_ids, type(bad.fault)) == (generated(engine, TEXT, 6), InputError)


def test_a_thread_does_not_wait_for_anothers_long_answer():
    engine, has_begun = engine_of(LlavaToy()), Event()
    long = Completion(RequestOptions(max_new_tokens=1900, allow_repetition=True), lambda _: has_begun.set())
    expected = generated(engine, asking(0), 4)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(engine.complete, [engine.dialogue(TEXT)], [long])
        assert has_begun.wait(PATIENCE)
        short, was_done = engine.answer(asking(0), max_new_tokens=4), long.is_done
        long.cancel()
    assert (short.token_ids, was_done) == (expected, False)


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": [*range(10, 60)]}],
    ids=lambda options: next(iter(options)),
)
def test_a_generation_config_is_followed(options):
    engine = engine_of(LlavaToy())
    plain = [generated(engine, messages, 16) for messages in CONVERSATIONS[:3]]
    engine.model.generation_config.update(**options)
    expected = [generated(engine, messages, 16) for messages in CONVERSATIONS[:3]]
    replies = engine.answer_batch(CONVERSATIONS[:3], max_new_tokens=16)
    assert [one.token_ids for one in replies] == expected != plain


def test_beams_go_to_generate_as_one_batch(checkpoint):
    engine = Engine(checkpoint, {"method": "divprune"})
    replies = engine.answer_batch(CONVERSATIONS[:3], max_new_tokens=4, num_beams=2)
    assert [one.token_ids for one in replies] == [generated(engine, one, 4, num_beams=2) for one in CONVERSATIONS[:3]]
    assert [one.report.keep < 1 for one in replies] == [True, False, True]


def test_a_failed_call_of_generate_is_made_again_in_halves(passes):
    engine = engine_of(LlavaToy())
    expected = engine.answer_batch(CONVERSATIONS, max_new_tokens=4, min_new_tokens=1)
    passes.clear()
    passes.on_pass = lambda rows, width: rows > 2 and width == 1 and bytearray(2**60)
    replies = engine.answer_batch(CONVERSATIONS, max_new_tokens=4, min_new_tokens=1)
    assert ([one.to_dict() for one in replies], passes.steps) == ([one.to_dict() for one in expected], [4] + [2] * 6)


def test_an_answer_may_outgrow_a_sliding_window():
    toy = TOYS["llava_next"]()
    engine = engine_of(toy, {"method": "none"})
    engine.config.text_config.sliding_window = 8
    assert engine.answer(TEXT, max_new_tokens=12).token_ids == generated(engine, TEXT, 12)


@only_on("llava", "qwen3_vl")
@pytest.mark.parametrize("method", ["visionzip", "fastv"])
def test_placement_changes_nothing(toy, checkpoint, tmp_path, method):
    def tokens(engine):
        return [one.token_ids for one in engine.answer_batch(CONVERSATIONS[:3], max_new_tokens=5)]

    plain = Engine(checkpoint, {"method": method})
    expected, on_disk = tokens(plain), {"device_map": {"model": "disk", "lm_head": "disk"}, "offload_folder": tmp_path}
    assert tokens(Engine(checkpoint, {"method": method}, **on_disk)) == expected
    with simulation():
        model = dispatched(plain.model, split_at(plain.model, units(plain.model)[-6], FIRST, SECOND))
        assert tokens(Engine(model, processor=plain.processor, cache_bytes=0)) == expected


def test_unpruned_in_bfloat16_the_logits_are_the_stock_models_to_the_bit():
    toy, ours = LlavaToy(), []
    engine = Engine(toy.lean({"method": "none"}).bfloat16(), processor=toy.processor(tokenizer()))
    inputs = engine.inputs([engine.dialogue(asking(0))]).to(torch.bfloat16)
    stock = (
        toy.stock().bfloat16().generate(**inputs, max_new_tokens=9, output_logits=True, return_dict_in_generate=True)
    )
    with engine.model.lm_head.register_forward_hook(lambda *given: ours.append(given[2].float())):
        engine.answer(asking(0), max_new_tokens=9)
    assert torch.equal(torch.cat(ours), torch.cat(stock.logits))


@pytest.mark.parametrize(("seconds", "batch_size", "trims"), [(-1, 3, 2), (-1, 1, 0), (float("inf"), 3, 0)])
def test_memory_is_given_back_after_a_long_start_into_a_running_batch(seconds, batch_size, trims, monkeypatch):
    calls = []
    monkeypatch.setattr("leanvlm.engine.scheduler.LONG_START", seconds)
    monkeypatch.setattr("leanvlm.engine.scheduler.trim_heap", lambda: calls.append(1))
    engine_of(LlavaToy()).answer_batch([TEXT] * 3, batch_size, max_new_tokens=6, ignore_eos=True)
    assert len(calls) == trims
