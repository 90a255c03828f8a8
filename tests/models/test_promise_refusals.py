"""What cannot work is refused with the reason."""

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.toys import IMAGE, Sample, generate, text

pytestmark = pytest.mark.every_family

FOUND_BY_BOUNDS = ("megrezo",)  # their other mismatches are in their own tests


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_implementation": "paged"}, "Continuous batching"),
        ({"prefill_chunk_size": 16}, "in one pass"),
        ({"pruning": {"pruning_loc": [8]}}, "layers are 0 to 7"),
        ({"pruning": {"keep": 0.05}}, "out of reach"),
        ({"pruning": {"kep": 0.5}}, "Did you mean 'keep'"),
    ],
)
@pytest.mark.full_attention
def test_generate(toy, options, reason):
    with pytest.raises(ValueError, match=reason):
        generate(toy.lean(), toy.inputs(toy.prompt()), **options)


def test_what_is_refused_works_without_pruning(toy):
    inputs = toy.inputs(toy.prompt())
    chunked = {} if toy.family in FOUND_BY_BOUNDS else {"prefill_chunk_size": 16}  # transformers splits media by ids
    for options in ({"cache_implementation": "static"}, chunked):
        ours = generate(toy.lean(), inputs, pruning={"method": "none"}, **options)
        assert torch.equal(ours.sequences, generate(toy.stock(), inputs).sequences)


@pytest.mark.full_attention
def test_forward(toy):
    model, inputs = toy.lean(), toy.inputs(toy.prompt())
    length = inputs["input_ids"].shape[1]
    offloaded = DynamicCache()
    offloaded.offloading = True
    for changes, reason in [
        ({"attention_mask": torch.zeros(1, 1, length, length)}, "2-D attention_mask"),
        ({"attention_mask": torch.ones(1, length + 1)}, "2-D attention_mask"),
        ({"position_ids": torch.arange(length)[None] % 30}, "start again within a row"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, length])}, "packed samples"),
        ({"is_causal": False}, "causal attention"),
        ({"prompt_mask": torch.ones(1, 3)}, "prompt_mask must have the input's shape"),
        ({"cache": StaticCache(model.config, 9)}, "max_cache_len=9"),
        ({"cache": offloaded}, "offloaded cache"),
        ({"input_ids": None}, "exactly one"),
    ]:
        with pytest.raises(ValueError, match=reason):
            model(**inputs | changes)


@pytest.mark.parametrize(
    "call", [lambda model, inputs: model(**inputs), lambda model, inputs: generate(model, inputs, num_beams=2)]
)
def test_image_tokens_must_match_the_images(toy, call):
    if toy.family in FOUND_BY_BOUNDS:
        with pytest.raises(ValueError, match=r"bounds hold \[9, 9, 9, 1\] tokens, and the image encoder gives \[9, "):
            call(toy.lean(), toy.inputs(toy.prompt() + Sample(torch.tensor([IMAGE]))))
        return
    sample, one_more = toy.prompt(), Sample(torch.tensor([IMAGE]))
    features = "9, 9, 9, 9" if toy.family == "internvl" else "36"  # each of its tiles counts as an image
    one_fewer = Sample(sample.ids[torch.arange(len(sample)) != 10], sample.tiles)
    for rows, counts in [
        ([sample + one_more], rf"\[37\] image tokens, and the images give \[{features}\]"),
        ([Sample(sample.ids)], r"36\] image tokens, and the images give no"),
        ([Sample(sample.ids), Sample(sample.ids)], r"36, 36\] image tokens, and the images give no"),
        ([Sample(text(9).ids, sample.tiles)], r"\[0\] image tokens"),
        ([sample + one_more, one_fewer], r"\[37, 35\] image tokens"),  # the total is right
    ]:
        with pytest.raises(ValueError, match=counts):
            call(toy.lean(), toy.inputs(*rows))


@pytest.mark.full_attention
def test_a_cache_must_fit_the_call(toy):
    model, inputs = toy.lean(), toy.inputs(toy.prompt())
    cache = model(**inputs).cache
    with pytest.raises(ValueError, match="holds 1 rows, but the input has 2"):
        model(text(2).ids.expand(2, -1), cache=cache)
    with pytest.raises(ValueError, match="no record"):
        model(**inputs | {"attention_mask": None}, cache=DynamicCache(list(cache)))
    model.train().gradient_checkpointing_enable()
    with torch.enable_grad(), pytest.raises(ValueError, match="Checkpointed layers"):
        model(text(2).ids[None], cache=cache)


def test_embeddings_without_images_do_not_run_unpruned_silently(toy):
    with pytest.warns(UserWarning, match="nothing is pruned"):
        toy.lean()(inputs_embeds=torch.randn(1, 9, 32))
