import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from leanvlm import SparseVLM
from leanvlm.models.pruning.budget import mean_tokens

FLAGS = [{}, {"merge_flag": False}, {"prune_flag": False}]


def layer_inputs(plan, tokens, depth):
    left = {step.layer: step.kept + step.clusters for step in plan}
    counts = [tokens]
    for layer in range(depth - 1):
        counts.append(left.get(layer, counts[-1]))
    return counts


@pytest.mark.parametrize(
    ("preset", "kept", "remaining", "reported", "true"),
    [
        (192, [300, 200, 110], [309, 204, 113], 192.03125, 206.5),
        (128, [303, 110, 36], [312, 117, 39], 128.625, 145.40625),
        (96, [238, 48, 26], [249, 55, 27], 96.9375, 114.09375),
        (64, [66, 30, 17], [82, 32, 18], 64.8125, 82.25),
    ],
)
def test_presets(preset, kept, remaining, reported, true):
    plan = SparseVLM(retained_tokens=preset).plan(576, 32)
    assert [(step.layer, step.kept, step.remaining) for step in plan] == [
        *zip([2, 6, 15], kept, remaining, strict=True)
    ]
    assert mean_tokens(plan, 576, 32, at_output=True) == reported
    assert mean_tokens(plan, 576, 32) == true


@pytest.mark.parametrize(
    ("flags", "counts"), [*zip(FLAGS, [[180, 114, 48], [192, 128, 64], [149, 78, 7]], strict=True)]
)
@pytest.mark.parametrize("layer", [0, 2, 20])
def test_one_pruning_layer(flags, counts, layer):
    plans = [SparseVLM(retained_tokens=preset, pruning_loc=[layer], **flags).plan(576, 32) for preset in (192, 128, 64)]
    assert [step.kept for (step,) in plans] == counts


def test_flags_are_obeyed_at_the_default_layers():
    assert [step.remaining for step in SparseVLM(merge_flag=False).plan(576, 32)] == [300, 200, 110]
    assert [step.merged for step in SparseVLM(prune_flag=False).plan(576, 32)] == [276, 128, 103]


def test_presets_scale_with_tokens_and_depth():
    assert [(step.layer, step.kept) for step in SparseVLM().plan(1152, 64)] == [(4, 600), (12, 400), (30, 220)]


@pytest.mark.parametrize("retained", [20, 100, 300, 500])
@pytest.mark.parametrize("layers", [None, [0, 9], [0, 3, 8, 20]])
def test_other_budgets_count_as_the_paper_does(retained, layers):
    plan = SparseVLM(retained_tokens=retained, pruning_loc=layers).plan(576, 32)
    assert retained - 1 <= mean_tokens(plan, 576, 32, at_output=True) <= retained


@given(st.integers(64, 20_000), st.integers(2, 96), st.floats(0.02, 0.999), st.sampled_from(FLAGS), st.data())
def test_keep_is_the_true_mean(tokens, depth, keep, flags, data):
    layers = data.draw(st.none() | st.sets(st.integers(0, depth - 1), min_size=1, max_size=6).map(sorted))
    settings = SparseVLM(keep=keep, pruning_loc=layers, **flags)
    try:
        settings.check(depth)
    except ValueError:
        assume(False)
    plan = settings.plan(tokens, depth)
    mean = sum(layer_inputs(plan, tokens, depth)) / depth
    assert mean == pytest.approx(keep * tokens, abs=2)
    assert mean <= keep * tokens + 1e-6 or all(step.kept == 1 for step in plan)


@given(st.integers(1, 40), st.integers(4, 40), st.sampled_from([{}, {"keep": 0.4}]), st.sampled_from(FLAGS))
def test_a_few_tokens_are_never_all_removed(tokens, depth, budget, flags):
    for step in SparseVLM(**budget, **flags).plan(tokens, depth):
        assert 1 <= step.kept < tokens
        assert step.clusters <= step.merged <= tokens - step.kept
        tokens = step.remaining


def test_a_tight_budget_moves_the_default_layers_forward():
    assert [SparseVLM(keep=keep).layers(32)[0] for keep in (0.33, 0.1, 0.05)] == [2, 1, 0]


@pytest.mark.parametrize("budget", [{"keep": 0.05}, {"retained_tokens": 20}])
def test_an_impossible_budget_names_a_possible_one(budget):
    with pytest.raises(ValueError, match="out of reach when pruning starts after layer 8 of 32") as error:
        SparseVLM(**budget, pruning_loc=[8, 16]).check(32)
    ((name, value),) = budget.items()
    least = type(value)(re.search(r"at least ([\d.]+),", str(error.value))[1])
    SparseVLM(**{name: least}, pruning_loc=[8, 16]).check(32)
