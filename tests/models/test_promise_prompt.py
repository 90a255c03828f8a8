"""The choice depends on the prompt only."""

import pytest
import torch
from transformers import SequenceBiasLogitsProcessor

from tests.toys import IMAGE, Sample, assert_close, generate, step_logits, text

pytestmark = pytest.mark.every_family


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=["greedy", "beams", "sampling"])
def test_no_cache_gives_the_same_tokens(toy, side, options, renumber):
    model, inputs, outputs = toy.lean({"renumber_positions": renumber}), toy.inputs(*toy.mixed_rows(), side=side), []
    for use_cache in (True, False):
        torch.manual_seed(0)
        outputs.append(generate(model, inputs, use_cache=use_cache, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert_close(step_logits(outputs[0]), step_logits(outputs[1]))


@pytest.mark.parametrize("images", [0, 1])
def test_a_generated_image_token_is_text(toy, images):
    model, inputs = toy.lean(), toy.inputs(toy.prompt(images))
    force = [SequenceBiasLogitsProcessor([[[IMAGE], 1000.0]])]
    cached, uncached = (generate(model, inputs, use_cache=use, logits_processor=force) for use in (True, False))
    assert cached.sequences[0, -5:].tolist() == [IMAGE] * 5
    assert_close(step_logits(cached), step_logits(uncached))


@pytest.mark.parametrize("marked_by", ["labels", "prompt_mask"])
@pytest.mark.full_attention
def test_answer_tokens_never_rate(toy, side, marked_by):
    model, rows = toy.lean(), toy.mixed_rows()
    inputs = toy.inputs(*(row + text(12, seed=7) for row in rows), side=side)
    is_answer = toy.inputs(*(Sample(torch.tensor([0] * len(row) + [1] * 12)) for row in rows), side=side)[
        "input_ids"
    ].bool()
    marks = {"labels": inputs["input_ids"].masked_fill(~is_answer, -100), "prompt_mask": ~is_answer}
    is_prompt = inputs["attention_mask"].bool() & ~is_answer
    expected = torch.cat([model(**toy.inputs(row)).logits[0] for row in rows])
    assert_close(model(**inputs, **{marked_by: marks[marked_by]}).logits[is_prompt], expected)
    assert not torch.allclose(model(**inputs).logits[is_prompt], expected, atol=1e-2)  # unmarked, the answer would rate


def test_generate_obeys_a_prompt_mask(toy):
    model, sample = toy.lean(), toy.prompt()
    expected = generate(model, toy.inputs(sample), 12)
    begun = toy.inputs(Sample(expected.sequences[0, :-2], sample.tiles))
    outputs = generate(model, begun, 2, prompt_mask=torch.arange(len(sample) + 10)[None] < len(sample))
    assert_close(step_logits(outputs), step_logits(expected)[:, -2:])


@pytest.mark.parametrize("draft", ["prompt lookup", "stock assistant", "pruned assistant"])
@pytest.mark.full_attention
def test_drafted_tokens_never_rate(toy, draft):
    model, inputs = toy.lean(), toy.inputs(toy.prompt() + text(4, seed=5) + text(4, seed=5))
    options = {
        "prompt lookup": {"prompt_lookup_num_tokens": 4},
        "stock assistant": {"assistant_model": toy.stock()},
        "pruned assistant": {"assistant_model": toy.lean({"keep": 0.3})},
    }
    if toy.has_axes and draft == "stock assistant":
        with pytest.raises(ValueError, match="stock assistant cannot"):
            generate(model, inputs, **options[draft])
        return
    assert_close(step_logits(generate(model, inputs, 12, **options[draft])), step_logits(generate(model, inputs, 12)))
