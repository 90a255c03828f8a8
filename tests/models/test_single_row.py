"""A single row takes a shorter way through the language model. The truth is the same row in a batch."""

from dataclasses import astuple

import pytest
import torch
from transformers import CompileConfig

from tests.compiling import Launches, counting_config, taping
from tests.models.test_gpu_costs import on_device
from tests.simulated_devices import simulation
from tests.toy_families import TOYS, only_on
from tests.toys import RETILED, LlavaToy, assert_close, generate, step_logits

COVERED = [
    {"method": "sparsevlm"},
    {"method": "sparsevlm", "prune_flag": False, "keep": 0.6, "debias": True, "renumber_positions": True},
    {"method": "sparsevlm", "merge_flag": False, "pruning_loc": [0, 7], "heads": [[0], [1, 3]], "keep": 0.5},
    {"method": "fastv"},
    {"method": "pyramiddrop"},
    {"method": "visionzip"},
    {"method": "visionzip", "as_published": False},
]


class DeepToy(LlavaToy):
    """As deep as LLaVA-1.5-7B."""

    def vision_options(self, patch):
        return super().vision_options(patch) | {"num_hidden_layers": 24}


def assert_same_reports(one, other):
    for mine, theirs in zip(one.stages, other.stages, strict=True):
        torch.testing.assert_close(astuple(mine), astuple(theirs))


@only_on("llava", "idefics3", "llava_next", "qwen3_vl", "megrezo")
@pytest.mark.parametrize("pruning", COVERED, ids=str)
def test_a_row_alone_is_as_in_a_batch(toy, pruning):
    pruning = pruning | ({"renumber_positions": False} if toy.has_axes else {})
    model, row = toy.lean(pruning), toy.prompt(2, question=70)
    alone, batch = (generate(model, toy.inputs(*[row] * rows), 3, output_pruning=True) for rows in (1, 2))
    assert_close(step_logits(alone)[0], step_logits(batch)[0])
    assert_same_reports(alone.pruning[0], batch.pruning[0])
    for own, theirs in zip(alone.cache.layers, batch.cache.layers, strict=True):
        assert_close(own.keys[0], theirs.keys[0])
        torch.testing.assert_close(*([part[0] for part in one.metadata.tensors] for one in (own, theirs)))


@pytest.mark.parametrize("pruning", COVERED, ids=str)
def test_the_host_waits_once_before_the_first_token(pruning):
    toy = LlavaToy()
    model, inputs = on_device(toy.lean(pruning), toy.inputs(toy.prompt(2)))
    with simulation() as costs:
        model(**inputs, logits_to_keep=1, output_pruning=True)
    assert costs.syncs == 1


def launches(model, inputs, **options):
    with Launches() as count:
        model.generate(**inputs, max_new_tokens=1, **options)
    return count.total


def test_uncompiled_it_takes_no_more_operations_than_stock():
    toy = DeepToy(depth=32)
    model, inputs = toy.lean(), toy.inputs(toy.prompt())
    most = launches(toy.stock(), inputs)
    for method in ("sparsevlm", "fastv", "pyramiddrop", "visionzip"):
        assert launches(model, inputs, pruning={"method": method}) <= most, method


@pytest.mark.compiles
def test_requests_of_many_lengths_share_a_few_graphs_and_leave_little_outside():
    toy, (config, graphs) = DeepToy(depth=32), counting_config()
    model = toy.lean()
    for images, question in ((1, 7), (1, 9), (2, 30), (1, 70), (3, 150)):
        inputs = toy.inputs(toy.prompt(images, question))
        assert_close(*(step_logits(generate(model, inputs, 1, compile_config=own)) for own in (config, None)))
    assert len(graphs) <= 15
    launches(model, inputs, compile_config=config)
    ours, stock = launches(model, inputs, compile_config=config), launches(toy.stock(), inputs)
    print(f"{len(graphs)} graphs, and outside them {ours} operations of stock's {stock}")
    assert ours <= 0.15 * stock


@pytest.mark.compiles
@pytest.mark.slow(cases=1)
@pytest.mark.parametrize(
    ("family", "pruning"),
    [*(("llava", own) for own in COVERED[1:]), ("qwen3_vl", COVERED[0]), ("idefics3", RETILED)],
    ids=str,
)
def test_each_method_compiles_without_a_break(family, pruning):
    toy, (config, graphs) = TOYS[family](), counting_config()
    model, inputs = toy.lean(pruning), toy.inputs(toy.prompt(2))
    ours, plain = (generate(model, inputs, 1, compile_config=own, output_pruning=True) for own in (config, None))
    assert graphs
    assert_close(step_logits(ours), step_logits(plain))
    assert_same_reports(ours.pruning[0], plain.pruning[0])


@pytest.mark.parametrize("pruning", COVERED, ids=str)
def test_a_recorded_prefill_serves_other_prompts(pruning, monkeypatch):
    toy = LlavaToy()
    model = toy.lean(pruning)
    with taping(monkeypatch) as replays:
        for seed in range(4):
            inputs = toy.inputs(toy.prompt(question=5 + 3 * seed, seed=seed))
            assert_close(*(step_logits(generate(model, inputs, 3, compile_config=x)) for x in (CompileConfig(), None)))
    assert (len(replays), len({*replays})) == (6, 2)  # the encoder and the prefill, from the second request on


def test_recordings_go_when_the_weights_move(monkeypatch):
    toy = LlavaToy(depth=4)
    model, inputs = toy.lean({"method": "fastv"}), toy.inputs(toy.prompt())
    with taping(monkeypatch) as replays:
        before = [generate(model, inputs, 1, compile_config=CompileConfig()) for _ in range(2)]
        weight = model.model.language_model.layers[0].mlp.up_proj.weight
        weight.data = weight.flip(0)
        after = generate(model, inputs, 1, compile_config=CompileConfig())
    assert replays and not torch.allclose(step_logits(after), step_logits(before[1]))
    assert_close(step_logits(after), step_logits(generate(model, inputs, 1)))


@pytest.mark.compiles
def test_a_compiler_that_fails_is_done_without():
    def broken(graph, _):
        raise OSError("no C compiler")

    toy = LlavaToy(depth=4)
    model, inputs = toy.lean({"method": "fastv"}), toy.inputs(toy.prompt())
    with pytest.warns(UserWarning, match="Compiling failed"):
        outputs = generate(model, inputs, 1, compile_config=CompileConfig(backend=broken, mode=None))
    assert_close(step_logits(outputs), step_logits(generate(model, inputs, 1)))
