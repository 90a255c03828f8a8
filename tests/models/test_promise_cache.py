"""The cache really shrinks, and carries all that later calls need."""

import copy

import pytest
import torch
from transformers import DynamicCache

from tests.plain_sparsevlm import plain_logits, turn_of
from tests.toys import Sample, assert_close, generate, step_logits, text

pytestmark = pytest.mark.every_family


def follow(toy, mask, *samples, side="left"):
    """Inputs that add `samples` to a cache that was made under `mask`."""
    inputs = toy.inputs(*samples, side=side)
    return {**inputs, "attention_mask": torch.cat([mask, inputs["attention_mask"]], dim=1)}


@pytest.mark.full_attention
def test_each_layer_stores_only_what_it_saw(toy):
    sample = toy.prompt()
    outputs = toy.lean({"pruning_loc": [1, 2, 5], "merge_flag": False})(**toy.inputs(sample))
    visual = [layer.keys.shape[2] - (len(sample) - 36) for layer in outputs.cache.layers]
    assert visual == [36, 36, 19, 12, 12, 12, 7, 7]  # 300, 200 and 110 of every 576
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in outputs.cache.layers)


@pytest.mark.full_attention
def test_a_batch_is_as_wide_as_its_longest_shortened_row(toy, side):
    model, rows = toy.lean(), toy.mixed_rows()
    together, *alone = (
        [layer.keys.shape[2] for layer in model(**inputs).cache.layers]
        for inputs in (toy.inputs(*rows, side=side), *map(toy.inputs, rows))
    )
    assert together == [max(widths) for widths in zip(*alone, strict=True)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.full_attention
def test_a_second_turn_with_new_images(toy, side, renumber, attention):
    model, stock = toy.lean({"renumber_positions": renumber}, attention), toy.stock("eager")
    firsts = [toy.prompt(1, 9, seed=1), toy.prompt(0, 4, seed=2), toy.prompt(2, 3, seed=3)]
    seconds = [toy.prompt(2, 3, seed=4), toy.prompt(1, 6, seed=5), toy.prompt(0, 2, seed=6)]
    inputs, cache = toy.inputs(*firsts, side=side), DynamicCache()
    one = generate(model, inputs, 3, cache=cache)
    later = follow(toy, torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1), *seconds, side=side)
    two = generate(model, toy.after(one.sequences, later), 3, cache=cache)
    for row, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        whole = first + Sample(one.sequences[row, -3:]) + second + Sample(two.sequences[row, -3:-1])
        turns = [
            turn_of(model, sample, start) for sample, start in ((first, 0), (second, len(first) + 3)) if sample.tiles
        ]
        assert_close(
            step_logits(two)[row], plain_logits(stock, toy.inputs(whole), turns, renumber_positions=renumber)[-3:]
        )


@pytest.mark.parametrize(
    "budgets",
    [({"pruning_loc": [1, 4]}, {"pruning_loc": [0, 2, 5]}), ({"keep": 1}, {}), ({}, {"keep": 1})],
    ids=["other layers", "unpruned first", "unpruned second"],
)
@pytest.mark.full_attention
def test_turns_may_differ_in_their_settings(toy, side, budgets, renumber):
    model, first, second = toy.lean(), toy.prompt(seed=1), toy.prompt(seed=2)
    early, late = ({**budget, "renumber_positions": renumber} for budget in budgets)
    inputs = toy.inputs(first, toy.prompt(2), side=side)
    cache = model(**inputs, pruning=early).cache
    logits = model(**follow(toy, inputs["attention_mask"], second, second), cache=cache, pruning=late).logits
    turns = [turn_of(model, first, 0, early), turn_of(model, second, len(first), late)]
    expected = plain_logits(toy.stock("eager"), toy.inputs(first + second), turns, renumber_positions=renumber)
    assert_close(logits[0], expected[len(first) :])


@pytest.mark.full_attention
def test_beam_search_in_a_second_turn(toy):
    model, first, second = toy.lean(), toy.prompt(seed=1), toy.prompt(seed=2)
    cache = model(**toy.inputs(first)).cache
    cache.batch_repeat_interleave(3)
    inputs = toy.inputs(Sample((first + second).ids, second.tiles))
    outputs = generate(model, inputs, 4, cache=cache, num_beams=3, output_scores=True)
    answer, turns = outputs.sequences[0, -4:], [turn_of(model, first), turn_of(model, second, len(first))]
    logits = plain_logits(toy.stock("eager"), toy.inputs(first + second + Sample(answer[:-1])), turns)[-4:]
    assert_close(outputs.sequences_scores[0], logits.log_softmax(-1)[range(4), answer].mean())


def test_the_cache_alone_is_enough_to_decode(toy, side, renumber):
    model, rows, more = toy.lean({"renumber_positions": renumber}), toy.mixed_rows(), text(4).ids.expand(4, -1)
    cache = model(**toy.inputs(*rows, side=side)).cache
    logits = torch.cat([model(part, cache=cache).logits for part in more.split([1, 3], dim=1)], dim=1)
    for row, own in zip(rows, logits, strict=True):
        assert_close(own, model(more[:1], cache=model(**toy.inputs(row)).cache).logits[0])


@pytest.mark.full_attention
def test_the_mask_can_hide_cached_tokens(toy):
    model, sample, more = toy.lean({"renumber_positions": not toy.has_axes}), toy.prompt(), text(3).ids[None]
    cache = model(**toy.inputs(sample)).cache
    expected = model(more, cache=copy.deepcopy(cache)).logits
    model(text(2, seed=9).ids[None], cache=cache)
    mask = torch.tensor([[1] * len(sample) + [0, 0, 1, 1, 1]])
    assert_close(model(more, attention_mask=mask, cache=cache).logits, expected)


@pytest.mark.parametrize("images", [0, 1], ids=["text", "a whole turn"])
@pytest.mark.full_attention
def test_cropping_undoes_later_calls(toy, side, renumber, images):
    model, inputs = toy.lean({"renumber_positions": renumber}), toy.inputs(*toy.mixed_rows(), side=side)
    cache = model(**inputs).cache
    original = copy.deepcopy(cache)
    later = follow(toy, inputs["attention_mask"], *(toy.prompt(images, length) for length in range(1, 5)), side=side)
    model(**later, cache=cache)
    cache.crop(-later["input_ids"].shape[1])
    assert [layer.keys.shape for layer in cache.layers] == [layer.keys.shape for layer in original.layers]
    more = text(3).ids.expand(4, -1)
    assert_close(model(more, cache=cache).logits, model(more, cache=original).logits)


@pytest.mark.full_attention
def test_cropping_the_end_of_a_padded_prompt(toy):
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows())
    outputs = model(**inputs)
    outputs.cache.crop(-2)
    assert_close(model(inputs["input_ids"][:, -2:], cache=outputs.cache).logits, outputs.logits[:, -2:])


@pytest.mark.full_attention
def test_cropping_through_an_image_is_refused_and_changes_nothing(toy):
    cache = toy.lean()(**toy.inputs(toy.prompt())).cache
    shapes = [layer.keys.shape for layer in cache.layers]
    with pytest.raises(ValueError, match="cuts through images"):
        cache.crop(-20)
    assert [layer.keys.shape for layer in cache.layers] == shapes


@pytest.mark.parametrize("empty", [lambda cache: cache.reset(), lambda cache: cache.crop(-999)], ids=["reset", "crop"])
@pytest.mark.full_attention
def test_an_emptied_cache_is_as_new(toy, empty):
    model, inputs = toy.lean(), toy.inputs(*toy.mixed_rows())
    cache = model(**toy.inputs(toy.prompt()), pruning={"pruning_loc": [3]}).cache
    empty(cache)
    model(text(3).ids[None], cache=copy.deepcopy(cache))
    assert_close(step_logits(generate(model, inputs, cache=cache)), step_logits(generate(model, inputs)))


@pytest.mark.parametrize(
    ("change", "argument", "rows"),
    [
        ("batch_select_indices", torch.tensor([2, 1]), [2, 1]),
        ("reorder_cache", torch.tensor([3, 3, 0, 2]), [3, 3, 0, 2]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_rows_take_their_record_along(toy, change, argument, rows):
    model, more = toy.lean(), text(2).ids.expand(4, -1)
    cache = model(**toy.inputs(*toy.mixed_rows())).cache
    expected = model(more, cache=copy.deepcopy(cache)).logits
    getattr(cache, change)(argument)
    assert_close(model(more[rows], cache=cache).logits, expected[rows])


def test_the_older_cache_keyword(toy):
    model, cache = toy.lean(), DynamicCache()
    generate(model, toy.inputs(toy.prompt()), past_key_values=cache)
    assert_close(
        model(text(2).ids[None], past_key_values=copy.deepcopy(cache)).logits,
        model(text(2).ids[None], cache=cache).logits,
    )
    assert cache.get_seq_length(7) < cache.get_seq_length(0)


@pytest.mark.full_attention
def test_images_after_a_turn_of_padded_text(toy, side, renumber):
    """The first turn leaves a stock cache, and its padding is longer than all of the second."""
    model, firsts, second = toy.lean({"renumber_positions": renumber}), [text(3), text(90)], toy.prompt()
    inputs, cache = toy.inputs(*firsts, side=side), DynamicCache()
    one = generate(model, inputs, 2, cache=cache)
    later = follow(toy, torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1), second, second)
    two = generate(model, toy.after(one.sequences, later), 3, cache=cache)
    for row, first in enumerate(firsts):
        whole = first + Sample(one.sequences[row, -2:]) + second + Sample(two.sequences[row, -3:-1])
        turns = [turn_of(model, second, len(first) + 2)]
        expected = plain_logits(toy.stock("eager"), toy.inputs(whole), turns, renumber_positions=renumber)
        assert_close(step_logits(two)[row], expected[-3:])
