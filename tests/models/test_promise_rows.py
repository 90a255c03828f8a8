"""A row of a batch gives what it gives alone, and calls do not affect each other."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plain_sparsevlm import plain_logits, turn_of
from tests.toys import Sample, assert_close, generate, step_logits

pytestmark = pytest.mark.every_family


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_greedy(toy, side, attention, renumber):
    model, rows = toy.lean({"renumber_positions": renumber}, attention), toy.mixed_rows()
    together = step_logits(generate(model, toy.inputs(*rows, side=side)))
    assert_close(together, torch.cat([step_logits(generate(model, toy.inputs(row))) for row in rows]))


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), min_size=2, max_size=4),
    st.sampled_from(["left", "right"]),
)
def test_any_batch_in_prefill(toy, shapes, side):
    model, rows = toy.lean({"keep": 0.4}), [toy.prompt(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs = toy.inputs(*rows, side=side)
    for row, logits, mask in zip(rows, model(**inputs).logits, inputs["attention_mask"].bool(), strict=True):
        assert_close(logits[mask], model(**toy.inputs(row)).logits[0])


def test_beam_search(toy, side):
    model, rows, beams = (
        toy.lean(),
        toy.mixed_rows(),
        {"num_beams": 3, "num_return_sequences": 2, "output_scores": True},
    )
    together = generate(model, toy.inputs(*rows, side=side), **beams)
    alone = [generate(model, toy.inputs(row), **beams) for row in rows]
    assert torch.equal(together.sequences[:, -5:], torch.cat([one.sequences[:, -5:] for one in alone]))
    assert_close(together.sequences_scores, torch.cat([one.sequences_scores for one in alone]))


@pytest.mark.full_attention
def test_sampling_draws_from_each_rows_own_distribution(toy, side):
    model, stock, rows = toy.lean(), toy.stock("eager"), [toy.prompt(1, 9, seed=1), toy.prompt(2, 3, seed=2)]
    torch.manual_seed(0)
    outputs = generate(model, toy.inputs(*rows, side=side), do_sample=True, num_return_sequences=2)
    assert not torch.equal(outputs.sequences[0], outputs.sequences[1])
    for index, (sequence, logits) in enumerate(zip(outputs.sequences, step_logits(outputs), strict=True)):
        row = rows[index // 2]
        expected = plain_logits(stock, toy.inputs(row + Sample(sequence[-5:-1])), [turn_of(model, row)])
        assert_close(logits, expected[-5:])


@pytest.mark.full_attention
def test_padding_costs_no_matrix_products(toy, side):
    model, rows, seen = toy.lean(), toy.mixed_rows(), []
    for layer in model.get_decoder().layers:
        for module in (layer.self_attn.q_proj, layer.mlp):
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    for inputs in (toy.inputs(*rows, side=side), *map(toy.inputs, rows)):
        model(**inputs)
    together, *alone = torch.tensor(seen).view(len(rows) + 1, -1)
    assert torch.equal(together, sum(alone))


def test_two_threads_on_one_model(toy):
    model = toy.lean()
    calls = [(toy.inputs(toy.prompt(1)), {"keep": 0.3}), (toy.inputs(*toy.mixed_rows()), {"keep": 0.7})]

    def run(call):
        outputs = generate(model, call[0], pruning=call[1], output_pruning=True)
        return step_logits(outputs), [row.keep for row in outputs.pruning]

    expected = list(map(run, calls))
    lockstep = Barrier(2, timeout=60)

    def wait_for_the_other(*_):
        lockstep.wait()

    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        for (logits, keep), (expected_logits, expected_keep) in zip(pool.map(run, calls), expected, strict=True):
            assert_close(logits, expected_logits)
            assert keep == expected_keep


def test_a_call_leaves_no_trace(toy):
    model, other, inputs = toy.lean({"keep": 0.3}), toy.lean({"keep": 0.8}), toy.inputs(*toy.mixed_rows())
    config, originals = model.config.to_dict(), copy.deepcopy(inputs)
    random_state, before = torch.get_rng_state(), model(**inputs).logits
    generate(other, inputs)
    generate(model, inputs, pruning={"keep": 0.5})
    assert torch.equal(model(**inputs).logits, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.config.to_dict() == config
    torch.testing.assert_close(inputs, originals, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), toy.stock().state_dict(), atol=0, rtol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.get_decoder().modules())
