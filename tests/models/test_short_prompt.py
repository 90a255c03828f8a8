"""A prompt that is shortened first gives, in the stock language model, what the pruned model gives."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from leanvlm import InputError, shorten_prompt, shortened_length
from tests.models.test_pixelprune import page as repeating_page
from tests.models.test_tower_families import inputs_for, speckles, waves
from tests.toy_families import TOYS
from tests.toys import RETILED, assert_close, text

SMALLER = {"detail_loss": 0.05, "merge_below": 0.1}


def assert_shortened(toy, inputs, pruning):
    model, layers = toy.lean(pruning), []
    with register_module_forward_hook(lambda module, *_: layers.append(module)):
        length = shortened_length(model.model, inputs)
    prompt, whole = shorten_prompt(model.model, inputs), model(**inputs, output_pruning=True)
    assert (layers, length) == ([], len(prompt.embeddings))
    assert length < inputs["input_ids"].shape[1]
    assert prompt.report.tokens_per_layer == whole.pruning[0].tokens_per_layer
    stock, added = toy.stock(), {}
    if prompt.deepstack_features is not None:
        by_layer = prompt.deepstack_features.split(prompt.embeddings.shape[1], dim=1)
        added = {"visual_pos_masks": torch.ones(1, length, dtype=torch.bool), "deepstack_visual_embeds": by_layer}
    states = stock.model.get_decoder()(
        inputs_embeds=prompt.embeddings[None],
        position_ids=prompt.positions[..., None, :],
        attention_mask=torch.ones(1, length),
        **added,
    )
    assert_close(stock.lm_head(states.last_hidden_state[0, -1]), whole.logits[0, -1])


@pytest.mark.parametrize("method", ["visionzip", "divprune", "random"])
def test_a_choice_before_the_first_layer(stock_toy, method):
    assert_shortened(stock_toy, stock_toy.inputs(stock_toy.prompt(images=2)), {"method": method, "keep": 0.4})


@pytest.mark.parametrize("method", ["none", "divprune"])
@pytest.mark.parametrize(
    ("family", "tower"), [("idefics3", RETILED["tower"]), ("llava_next", SMALLER), ("llava_onevision", SMALLER)]
)
def test_fewer_tiles(family, tower, method):
    toy = TOYS[family]()
    assert_shortened(toy, inputs_for(toy, waves(48, 40)), {"method": method, "tower": tower})


@pytest.mark.parametrize("family", ["smallvlm", "megrezo"])
@pytest.mark.parametrize("image", [waves(48, 40), speckles(48, 40)], ids=["smooth", "detailed"])
def test_the_length_in_the_families_that_transformers_lacks(family, image):
    toy = TOYS[family]()
    model, inputs = toy.lean({"method": "divprune", "keep": 0.5, "tower": SMALLER}), inputs_for(toy, image)
    entering = model(**inputs, output_pruning=True).pruning[0]
    expected = inputs["input_ids"].shape[1] - len(entering.visual) + entering.tokens_per_layer[0]
    assert shortened_length(model.model, inputs) == len(shorten_prompt(model.model, inputs).embeddings) == expected


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_pixelprune(family):
    toy = TOYS[family]()
    assert_shortened(toy, toy.inputs(text(3) + repeating_page() + text(4)), {"method": "pixelprune"})


def test_stages_between_layers_and_batches_are_refused():
    toy = TOYS["llava"]()
    for function in (shorten_prompt, shortened_length):
        with pytest.raises(InputError, match="between the language model's layers"):
            function(toy.lean().model, toy.inputs(toy.prompt()), {"method": "fastv"})
        with pytest.raises(InputError, match="one by one"):
            function(toy.lean().model, toy.inputs(toy.prompt(), toy.prompt()), {"method": "random"})
