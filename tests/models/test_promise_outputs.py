"""Outputs line up with the input, gradients flow, and the model can say what it did."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig

from tests.plain_sparsevlm import plain_logits, turn_of
from tests.toys import IMAGE, VOCABULARY, assert_close, generate, text

pytestmark = pytest.mark.every_family


def test_removed_positions_are_zeros_and_all_text_stays(toy, side):
    inputs = toy.inputs(*toy.mixed_rows(), side=side)
    outputs = toy.lean()(**inputs, output_pruning=True)
    expected = inputs["attention_mask"].bool()
    for row, report in zip(expected, outputs.pruning, strict=True):
        for stage in report.stages:
            row[stage.dropped] = row[stage.merged] = False
    assert outputs.logits.shape == (*inputs["input_ids"].shape, VOCABULARY)
    assert torch.equal(outputs.logits.any(-1), expected)
    assert expected[inputs["attention_mask"].bool() & (inputs["input_ids"] != IMAGE)].all()


@pytest.mark.parametrize(
    ("wanted", "columns"), [(1, [-1]), (20, slice(-20, None)), (torch.tensor([0, 9, 40]), [0, 9, 40])]
)
def test_logits_to_keep(toy, side, wanted, columns):
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows(), side=side)
    assert_close(model(**inputs, logits_to_keep=wanted).logits, model(**inputs).logits[:, columns])


def test_removed_positions_stay_out_of_the_loss(toy, side):
    inputs = toy.inputs(*toy.mixed_rows(), side=side)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    outputs = toy.lean()(**inputs, labels=labels)
    live = outputs.logits[:, :-1].any(-1)
    assert not live[inputs["attention_mask"][:, :-1].bool()].all()
    assert_close(outputs.loss, cross_entropy(outputs.logits[:, :-1][live], labels[:, 1:][live]))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@torch.enable_grad()
@pytest.mark.full_attention
def test_gradients_equal_the_plain_versions(toy, side, checkpointing):
    model, stock, answer = toy.lean().train(), toy.stock("eager"), text(3, seed=8)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
    rows = [toy.prompt(1, 9, seed=1), toy.prompt(2, 3, seed=2)]
    inputs = toy.inputs(*(row + answer for row in rows), side=side)
    is_answer = inputs["attention_mask"].bool() & (inputs["attention_mask"].flip(1).cumsum(1).flip(1) <= 3)
    model(**inputs, labels=inputs["input_ids"].masked_fill(~is_answer, -100)).loss.backward()
    logits = torch.cat([plain_logits(stock, toy.inputs(row + answer), [turn_of(model, row)])[-4:-1] for row in rows])
    cross_entropy(logits, answer.ids.repeat(2)).backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3, msg=name)


@pytest.mark.full_attention
def test_hidden_states_and_attentions_line_up(toy, side):
    inputs, wanted = toy.inputs(*toy.mixed_rows(), side=side), {"output_hidden_states": True, "output_attentions": True}
    outputs = toy.lean({"pruning_loc": [2]}, "eager")(**inputs, **wanted, output_pruning=True)
    stock, real = toy.stock("eager")(**inputs, **wanted), inputs["attention_mask"].bool()
    assert [states.shape for states in outputs.hidden_states] == [states.shape for states in stock.hidden_states]
    assert_close(outputs.hidden_states[2][real], stock.hidden_states[2][real])
    assert_close(outputs.hidden_states[3], stock.hidden_states[3] * outputs.logits.any(-1, keepdim=True))
    assert_close(outputs.attentions[2].transpose(1, 2)[real], stock.attentions[2].transpose(1, 2)[real])
    assert not outputs.attentions[3][0, :, :, outputs.pruning[0].stages[0].dropped].any()
    assert_close(outputs.attentions[3].sum(-1).transpose(1, 2)[outputs.logits.any(-1)].mean(), torch.tensor(1.0))


def test_the_backbone_marks_its_outputs(toy):
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows())
    outputs = model.model(**inputs)
    assert torch.equal(outputs.kept_mask, outputs.last_hidden_state.any(-1))
    assert_close(model.lm_head(outputs.last_hidden_state), model(**inputs, return_dict=False)[0])


@pytest.mark.full_attention
def test_the_report_accounts_for_every_token(toy, side):
    inputs = toy.inputs(*toy.mixed_rows(), side=side)
    reports = toy.lean()(**inputs, output_pruning=True).pruning
    assert [len(report.stages) for report in reports] == [3, 0, 3, 3]
    for ids, report in zip(inputs["input_ids"], reports, strict=True):
        live = (ids == IMAGE).nonzero()[:, 0].tolist()
        assert report.visual.tolist() == live
        for stage in report.stages:
            assert report.tokens_per_layer[stage.layer] == len(live)
            assert sorted(torch.cat([stage.kept, stage.dropped, stage.merged]).tolist()) == sorted(live)
            homes = dict(zip(stage.merged.tolist(), stage.merged_into.tolist(), strict=True))
            assert set(homes.values()) == {centre for centre in stage.centres.tolist() if homes[centre] == centre}
            live = stage.kept.tolist() + stage.centres.tolist()


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 3}, {"use_cache": False}]
)
def test_generate_reports_once_per_input_row(toy, side, options):
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows(), side=side)
    kept = [
        [[stage.kept.tolist() for stage in row.stages] for row in outputs.pruning]
        for outputs in (model(**inputs, output_pruning=True), generate(model, inputs, output_pruning=True, **options))
    ]
    assert kept[0] == kept[1]


def test_a_later_turn_is_reported_in_the_whole_sequences_columns(toy):
    model, first, second = toy.lean(), toy.prompt(seed=1), toy.prompt(seed=2)
    inputs = {**toy.inputs(second), "attention_mask": None}
    (report,) = model(**inputs, cache=model(**toy.inputs(first)).cache, output_pruning=True).pruning
    assert torch.equal(report.visual, (second.ids == IMAGE).nonzero()[:, 0] + len(first))
    assert torch.isin(report.stages[0].kept, report.visual).all()


@pytest.mark.full_attention
def test_the_report_with_a_generation_config(toy):
    config = GenerationConfig(max_new_tokens=2)
    outputs = toy.lean().generate(**toy.inputs(toy.prompt()), generation_config=config, output_pruning=True)
    assert len(outputs.pruning[0].stages) == 3
    assert not config.return_dict_in_generate


def test_an_unpruned_call_reports_so(toy):
    (report,) = generate(toy.lean({"method": "none"}), toy.inputs(toy.prompt()), output_pruning=True).pruning
    assert (report.stages, report.keep, report.tokens_per_layer) == ((), 1, [36] * 8)
