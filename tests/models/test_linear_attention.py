"""The promises on Qwen3.5, where they need tests of their own. The truth is the stock model on the tokens that stay."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, pad
from transformers import BatchFeature, DynamicCache

import leanvlm
from tests.models.test_promise_cache import follow
from tests.models.test_promise_fused import Operations
from tests.toolkit.requesting import picture
from tests.toy_families import only_on
from tests.toys import IMAGE, assert_close, generate, step_logits, text

pytestmark = only_on("qwen3_5")
NONE = {"method": "none"}


def dropped(model, toy, sample, start=0, **options):
    """The columns that a row loses alone. test_methods.py checks the choice itself."""
    (report,) = model(**toy.inputs(sample), output_pruning=True, **options).pruning
    return [start + column for stage in report.stages for column in stage.dropped.tolist()]


def plain_logits(toy, sample, without, stock=None, answer=None):
    """(length, vocabulary), with zeros in the columns that are left out. `answer` is text, whatever its ids."""
    stock, inputs = stock or toy.stock("eager"), toy.inputs(sample)
    states = stock.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states[0]
    positions = stock.model.get_rope_index(**inputs)[0]
    if answer is not None:
        states = torch.cat([states, stock.get_input_embeddings()(answer[None])], dim=1)
        positions = torch.cat([positions, (positions.max() + 1 + torch.arange(len(answer))).expand(3, 1, -1)], dim=2)
    kept = [column for column in range(states.shape[1]) if column not in without]
    outputs = stock.get_decoder()(inputs_embeds=states[:, kept], position_ids=positions[..., kept], use_cache=False)
    logits = stock.lm_head(outputs.last_hidden_state[0])
    return logits.new_zeros(states.shape[1], logits.shape[1]).index_copy(0, torch.tensor(kept), logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_batch_equals_the_stock_model_on_what_is_left(toy, side, attention):
    model, rows = toy.lean(attention=attention), [*toy.mixed_rows(), text(2) + toy.video(0) + text(3), text(2)]
    inputs = toy.inputs(*rows, side=side)
    prefill, outputs = model(**inputs).logits, generate(model, inputs, 3)
    for index, row in enumerate(rows):
        expected = plain_logits(toy, row, dropped(model, toy, row), answer=outputs.sequences[index, -3:-1])
        assert_close(prefill[index, inputs["attention_mask"][index].bool()], expected[:-2])
        assert_close(step_logits(outputs)[index], expected[-3:])


@pytest.mark.parametrize(
    ("images", "early", "late"),
    [(1, None, None), (0, None, None), (1, NONE, None), (1, None, NONE), (0, NONE, NONE)],
    ids=["pruned", "text first", "unpruned first", "unpruned second", "nothing pruned"],
)
def test_three_turns(toy, side, images, early, late):
    """The stock model's state takes in padding on the right, so an unpruned first turn is padded on the left."""
    model, cache = toy.lean(), DynamicCache()
    firsts = [toy.prompt(images, 9, seed=1), toy.prompt(0, 4, seed=2), toy.prompt(2 * images, 3, seed=3)]
    seconds, thirds = [toy.prompt(2, 3, seed=4), toy.prompt(1, 6, seed=5), text(2)], [text(1), text(6), text(0)]
    one = toy.inputs(*firsts, side="left" if early else side)
    two = follow(toy, one["attention_mask"], *seconds, side=side)
    three = follow(toy, two["attention_mask"], *thirds, side=side)
    for inputs, pruning in ((one, early), (two, late), (three, None)):
        model(**inputs, cache=cache, pruning=pruning)
    more = text(2, seed=7).ids
    logits = model(more.expand(3, -1), cache=cache).logits
    for own, first, second, third in zip(logits, firsts, seconds, thirds, strict=True):
        gone = dropped(model, toy, first, pruning=early) + dropped(model, toy, second, len(first), pruning=late)
        assert_close(own, plain_logits(toy, first + second + third, gone, answer=more)[-2:])


def test_beams_after_a_turn_that_left_a_stock_cache(toy):
    model, first, second = toy.lean(), text(6), toy.prompt(seed=2)
    cache = model(**toy.inputs(first + first, first + first)).cache
    outputs = generate(model, toy.inputs(first + first + second), 4, cache=cache, num_beams=2, output_scores=True)
    answer = outputs.sequences[0, -4:]
    logits = plain_logits(toy, first + first + second, dropped(model, toy, second, 12), answer=answer[:-1])[-4:]
    assert_close(outputs.sequences_scores[0], logits.log_softmax(-1)[range(4), answer].mean())


def test_skipped_tokens_are_left_out(toy, side):
    model, stock, rows = toy.lean(), toy.stock(), [toy.prompt(seed=1), toy.prompt(2, 3, seed=2)]
    inputs, more = toy.inputs(*rows, side=side), text(2).ids
    visual, real = inputs["input_ids"] == IMAGE, inputs["attention_mask"].bool()
    skipped, positions = visual & (visual.cumsum(1) % 3 > 0), stock.model.get_rope_index(**inputs)[0]
    first = model.get_decoder()(
        inputs_embeds=stock.model(**inputs, output_hidden_states=True).hidden_states[0],
        attention_mask=real,
        position_ids=positions,
        visual_mask=visual,
        skipped_mask=skipped,
        pruning={"method": "none", "tower": {"tiles": 1}},
        use_cache=True,
    )
    following = (positions.amax((0, 2))[:, None] + 1 + torch.arange(2)).expand(3, -1, -1)
    logits = model(more.expand(2, -1), position_ids=following, cache=first.cache).logits
    for index, row in enumerate(rows):
        expected = plain_logits(toy, row, skipped[index, real[index]].nonzero()[:, 0].tolist(), answer=more)
        assert_close(torch.cat([model.lm_head(first.last_hidden_state[index, real[index]]), logits[index]]), expected)


def test_the_cache_shrinks_and_padding_costs_no_matrix_products(toy, side):
    model, rows, seen = toy.lean({"keep": 0.25}), toy.mixed_rows(), []
    layers = model.get_decoder().layers
    for module in (layers[0].linear_attn.in_proj_qkv, layers[3].self_attn.q_proj, layers[4].mlp):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    cache = model(**toy.inputs(*rows, side=side)).cache
    left = [len(row) - (visual := int((row.ids == IMAGE).sum())) + visual // 4 for row in rows]
    assert sum(seen) == 3 * sum(left)
    assert [cache.layers[layer].keys.shape[2] for layer in (3, 7)] == [max(left)] * 2


def test_sdpa_runs_fused_and_no_square_matrix_is_built(toy):
    toy = replace(toy, side=24)
    model, inputs = toy.lean({"method": "random", "keep": 0.5}), toy.inputs(toy.prompt(1, 30), toy.prompt(1, 4))
    encoded = toy.encoded(model, inputs)
    with Operations() as seen:
        model(**encoded)
    assert sum("scaled_dot_product" in name or "_safe_softmax" in name for name in seen.names) == 2
    assert torch.__version__ < "2.9" or not [shape for shape in seen.shapes if sum(size > 256 for size in shape) > 1]


@pytest.mark.parametrize("checkpointing", [False, True])
@torch.enable_grad()
def test_gradients_equal_the_stock_models(toy, side, checkpointing):
    model, stock, answer = toy.lean().train(), toy.stock("eager"), text(3, seed=8)
    rows = [toy.prompt(1, 9, seed=1), toy.prompt(2, 3, seed=2)]
    logits = [plain_logits(toy, row, dropped(model, toy, row), stock, answer.ids)[-4:-1] for row in rows]
    cross_entropy(torch.cat(logits), answer.ids.repeat(2)).backward()
    if checkpointing:
        model.gradient_checkpointing_enable()
    inputs = toy.inputs(*(row + answer for row in rows), side=side)
    is_answer = inputs["attention_mask"].bool() & (inputs["attention_mask"].flip(1).cumsum(1).flip(1) <= 3)
    model(**inputs, labels=inputs["input_ids"].masked_fill(~is_answer, -100)).loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3, msg=name)


def test_attentions_and_the_report_line_up(toy, side):
    inputs = toy.inputs(*toy.mixed_rows(), side=side)
    outputs = toy.lean(attention="eager")(**inputs, output_attentions=True, output_pruning=True)
    live = outputs.logits.any(-1)
    assert len(outputs.attentions) == 2
    for weights in outputs.attentions:
        assert torch.equal(weights.any(1).any(1), live)
        assert_close(weights.sum(-1).mean(1), live.float())
    for ids, own, report in zip(inputs["input_ids"], live, outputs.pruning, strict=True):
        kept = [column for stage in report.stages for column in stage.kept.tolist()]
        assert kept == (own & (ids == IMAGE)).nonzero()[:, 0].tolist()


def test_bfloat16_follows_float32(toy):
    model, inputs = toy.lean({"method": "random"}), toy.inputs(*toy.mixed_rows(), side="right")
    expected, dtype = generate(model, inputs, 1).logits[0], torch.bfloat16
    outputs = generate(model.to(dtype), BatchFeature(inputs).to(dtype), 3)
    assert step_logits(outputs).isfinite().all()
    assert torch.cosine_similarity(outputs.logits[0], expected).min() > 0.95


@pytest.mark.parametrize("method", ["sparsevlm", "fastv", "pyramiddrop", "dart"])
def test_methods_that_choose_between_layers_are_refused(toy, method):
    with pytest.raises(ValueError, match=f"'{method}' chooses tokens between layers.*linear attention.*'divprune'"):
        toy.lean({"method": method})
    ids = text(9).ids[None]
    with pytest.raises(ValueError, match="between layers"):
        toy.lean().get_decoder()(ids, visual_mask=ids > 40, pruning={"method": method})


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"cache_implementation": "static"}, "static cache"), ({"prompt_lookup_num_tokens": 3}, "Leave out drafts")],
)
def test_what_needs_another_cache_works_only_without_pruning(toy, options, reason):
    model, inputs = toy.lean(), toy.inputs(toy.prompt() + text(4, seed=5) + text(4, seed=5))
    with pytest.raises(ValueError, match=reason):
        generate(model, inputs, **options)
    expected = generate(toy.stock(), inputs, **options).sequences
    assert torch.equal(generate(model, inputs, pruning=NONE, **options).sequences, expected)


def test_the_state_cannot_forget_but_can_start_anew(toy):
    model, sample, more = toy.lean(), toy.prompt(), text(2).ids[None]
    cache = model(**toy.inputs(sample)).cache
    expected = model(more, cache=copy.deepcopy(cache)).logits
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-2)
    with pytest.raises(ValueError, match="hides cached tokens"):
        model(more, attention_mask=pad(torch.ones(1, len(sample) + 1), (1, 0)), cache=cache)
    assert torch.equal(model(more, cache=cache).logits, expected)
    cache.crop(-999)
    inputs = toy.inputs(*toy.mixed_rows())
    assert torch.equal(step_logits(generate(model, inputs, 2, cache=cache)), step_logits(generate(model, inputs, 2)))


def test_offloading_changes_nothing(toy, checkpoint, tmp_path):
    places, inputs = {"model": "disk", "lm_head": "disk"}, toy.inputs(*toy.mixed_rows(), side="right")
    model = leanvlm.load(checkpoint, {"method": "visionzip"}, device_map=places, offload_folder=tmp_path)
    assert all(weight.is_meta for weight in model.parameters())
    assert_close(*(step_logits(generate(one, inputs, 2)) for one in (model, toy.lean({"method": "visionzip"}))))


def test_the_engine_does_without_drafts_prefixes_and_graphs(toy, checkpoint):
    engine = leanvlm.Engine(checkpoint, {"keep": 0.5}, dtype="float32")
    for question, tokens in (("w20", 64), ("w21 w22", 3)):
        parts = [{"type": "image", "image": picture(0)}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts}]
        inputs = engine.inputs([engine.dialogue(messages)])
        expected = generate(toy.lean({"keep": 0.5}), inputs, tokens).sequences[0, -tokens:]
        assert [*engine.answer(messages, max_new_tokens=tokens).token_ids] == expected.tolist()
    engine.compile = True
    with pytest.warns(UserWarning, match="runs uncompiled, since it has linear attention"):
        assert [*engine.answer(messages, max_new_tokens=tokens).token_ids] == expected.tolist()


def test_the_defaults_work(toy, checkpoint, tmp_path):
    """The Hub's checkpoints also hold a head for multi-token prediction."""
    inputs, source = toy.inputs(toy.prompt()), shutil.copytree(checkpoint, tmp_path / "source")
    save_file(toy.stock().state_dict() | {"mtp.fc.weight": torch.ones(2, 2)}, source / "model.safetensors")
    expected = step_logits(generate(toy.stock(), inputs))
    for folder in (source, leanvlm.convert(source, tmp_path / "out")):
        assert_close(step_logits(generate(leanvlm.load(folder), inputs)), expected)
