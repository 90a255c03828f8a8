"""What labels say of the prompt, however a collator makes them."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from leanvlm.models.pruning.methods import METHODS
from tests.toy_families import TOYS, only_on
from tests.toys import IMAGE, SEPARATOR, VIDEO, Sample, assert_close, text

ANSWER = text(4, seed=8)
MASKED = {"nothing": [], "padding": [0], "images": [0, IMAGE], "special tokens": [0, IMAGE, SEPARATOR]}


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*prompt_mask")
        yield


def whole_text(inputs, masked="images"):
    return inputs["input_ids"].masked_fill(torch.isin(inputs["input_ids"], torch.tensor(MASKED[masked])), -100)


def answered(toy, *rows, side="left", answer=ANSWER):
    """The inputs, their prompt_mask, and labels for the answers alone."""
    inputs = toy.inputs(*(row + answer for row in rows), side=side)
    real = inputs["attention_mask"].bool()
    is_answer = real & (real.flip(1).cumsum(1).flip(1) <= len(answer))
    return inputs, ~is_answer, inputs["input_ids"].masked_fill(~is_answer, -100)


def shifted(labels):
    return pad(labels[:, 1:], (0, 1), value=-100)


@pytest.mark.parametrize("masked", MASKED)
def test_labels_on_the_whole_text_warn_and_yield_to_a_prompt_mask(toy, side, masked):
    model, rows = toy.lean(), [toy.prompt(1, 9, seed=1), toy.prompt(0, 5, seed=2)]
    inputs, prompt, _ = answered(toy, *rows, side=side)
    labels = whole_text(inputs, masked)
    with pytest.warns(UserWarning, match="labels cover the question.*'sparsevlm'"):
        model(**inputs, labels=labels)
    with no_warning():
        outputs = model(**inputs, labels=labels, prompt_mask=prompt)
    in_prompt = prompt[0] & inputs["attention_mask"][0].bool()
    assert_close(outputs.logits[0, in_prompt], model(**toy.inputs(rows[0])).logits[0])
    live = outputs.logits.any(-1)
    assert_close(outputs.loss, cross_entropy(outputs.logits[live], shifted(labels)[live]))


def test_a_row_that_starts_with_its_image_warns_too(toy):
    inputs = toy.inputs(toy.image(0) + text(9))
    with pytest.warns(UserWarning, match="labels cover the question"):
        toy.lean()(**inputs, labels=whole_text(inputs, "special tokens"))


def test_masked_tokens_after_the_image_do_not_hide_a_labelled_question():
    toy = TOYS["llava"]()
    inputs = toy.inputs(toy.prompt(1, 0) + Sample(torch.full((3,), SEPARATOR)) + text(9))
    with pytest.warns(UserWarning, match="labels cover the question"):
        toy.lean()(**inputs, labels=whole_text(inputs, "special tokens"))


@only_on("llava_onevision", "qwen2_5_vl", "qwen3_vl")
def test_videos_warn_as_images_do(toy):
    inputs = toy.inputs(toy.video(0) + text(9))
    with pytest.warns(UserWarning, match="labels cover the question"):
        toy.lean()(**inputs, labels=inputs["input_ids"].masked_fill(inputs["input_ids"] == VIDEO, -100))


@only_on("idefics3", "llava")
@pytest.mark.parametrize(
    "settings", [*({"method": name} for name in METHODS if name != "pixelprune"), {"keep": 1}], ids=str
)
def test_a_method_warns_or_else_chooses_as_for_the_prompt_alone(toy, settings):
    if settings.get("method") == "downscale" and toy.family == "llava":
        pytest.skip("only for towers that work on tiles")
    model, row = toy.lean(settings), toy.prompt()
    inputs = toy.inputs(row + ANSWER)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        logits = model(**inputs, labels=whole_text(inputs)).logits[:, : len(row)]
        is_alike = torch.allclose(logits, model(**toy.inputs(row)).logits, atol=3e-4)
    assert is_alike != any("labels cover the question" in str(one.message) for one in said)


def test_labels_on_answers_give_what_their_prompt_mask_gives(toy, side):
    """In two turns, of which the second has a prompt of one token after its image."""
    model, first = toy.lean(), toy.prompt(1, 5, seed=1)
    inputs, prompt, _ = answered(toy, first + ANSWER + toy.prompt(1, 1), toy.prompt(1, 3, seed=2), side=side)
    prompt[0, len(first) : len(first) + len(ANSWER)] = False
    labels = inputs["input_ids"].masked_fill(prompt, -100)
    expected = model(**inputs, prompt_mask=prompt).logits
    with no_warning():
        outputs = model(**inputs, labels=labels)
    assert_close(outputs.logits, expected)
    assert_close(outputs.loss, cross_entropy(expected.flatten(0, 1), shifted(labels).flatten()))


@only_on("llava", "megrezo")
def test_other_spellings_of_the_labels(toy):
    model, (inputs, prompt, labels) = toy.lean(), answered(toy, toy.prompt(1, 5), toy.prompt(1, 3, seed=2))
    logits = model(**inputs, prompt_mask=prompt).logits
    loss = cross_entropy(logits.flatten(0, 1), shifted(labels).flatten())
    spellings = [
        {"labels": inputs["input_ids"], "shift_labels": shifted(labels)},
        {"labels": labels, "prompt_mask": torch.ones_like(prompt)},
        {"labels": labels.masked_fill(prompt, -1), "ignore_index": -1},
        {"labels": labels[:, -5:], "logits_to_keep": 5},
        {"labels": labels, "shift_labels": shifted(labels)[:, -5:-1], "logits_to_keep": torch.arange(-5, -1)},
    ]
    with no_warning():
        assert_close(model(**inputs, shift_labels=shifted(labels)).logits, logits)
        for spelling in spellings:
            assert_close(model(**inputs, **spelling).loss, loss)
    with pytest.raises(ValueError, match="Labels must have the input's shape"):
        model(**inputs, labels=labels[:, :9])
    with pytest.raises(ValueError, match="Leave out logits_to_keep"):
        model(**inputs, labels=labels, logits_to_keep=5)


@pytest.mark.parametrize("images", [0, 1])
def test_an_image_token_in_an_answer_is_text(toy, images):
    model, row, answer = toy.lean(), toy.prompt(images), text(2) + Sample(torch.tensor([IMAGE])) + text(2)
    inputs, prompt, labels = answered(toy, row, answer=answer)
    inputs |= {name: value for name, value in toy.inputs(row).items() if name == "image_encoding"}
    with no_warning():
        assert_close(model(**inputs, labels=labels).logits, model(**inputs, prompt_mask=prompt).logits)


@only_on("llava", "idefics3")
def test_a_labelled_image_is_still_an_image(toy):
    model, row = toy.lean({"method": "none"}), toy.prompt()
    inputs, _, labels = answered(toy, row, answer=text(2) + toy.image(1) + text(2))
    assert_close(model(**inputs, labels=labels).loss, toy.stock()(**inputs, labels=labels).loss)
    with pytest.raises(ValueError, match="Image tokens and images do not match"):
        toy.lean()(input_ids=row.ids[None], labels=row.ids[None])


@torch.enable_grad()
def test_training_without_labels_warns(toy):
    model, (inputs, prompt, _) = toy.lean().train(), answered(toy, toy.prompt())
    with pytest.warns(UserWarning, match="trains without labels or prompt_mask"):
        model(**inputs)
    with no_warning():
        model(**inputs, prompt_mask=prompt)
        model(**inputs, pruning={"method": "divprune"})
        model(**toy.inputs(toy.prompt(0)))
        model.eval()(**inputs)
