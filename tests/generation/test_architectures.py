"""Batches, caches and shared prefixes against unpadded, uncached passes, on many kinds of causal model."""

import pytest
import torch

from leanvlm import PromptArrayGenerator, expand, merged_decoding
from leanvlm.generation.variant_reader import VariantReader
from tests.generation.plain_arrays import (
    ARCHITECTURES,
    PAD,
    alone,
    ids_of,
    plain_greedy,
    recorded,
    text_model,
    word_tokenizer,
    words,
)
from tests.toys import assert_close

PREFIX = words(0, 12)
ENDINGS = [words(1, 2), words(2, 16), "", words(3, 2)]  # one row's padding is longer than the prefix
PROMPT = "{} {{{}|{}&{}~{}}}".format(PREFIX, *ENDINGS)
TEXTS = [f"{PREFIX} {ending}" for ending in ENDINGS]
SHARE_NOTHING = ("mamba", "lfm2", "rwkv", "openai-gpt")


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_variant_of_each_sequence_gets_the_logits_it_gets_alone(kind, use_cache):
    model = text_model(kind)
    rows = PromptArrayGenerator(model, word_tokenizer()).rows(expand(PROMPT))
    reader, answers = VariantReader(model, rows, 2, PAD, use_cache), torch.tensor([[7, 8, 9], [10, PAD, 11]])
    actual = [reader.start(), *(reader.step(tokens) for tokens in answers.T)]
    for variant, text in enumerate(TEXTS):
        for sequence, answer in enumerate(answers.tolist()):
            expected = model(torch.tensor([ids_of(text) + answer]), use_cache=False).logits[0, -4:]
            assert_close(torch.stack([logits[variant, sequence] for logits in actual]), expected)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_decoding_equals_plain_passes_merged_in_float64(kind):
    model = text_model(kind)
    expected = plain_greedy([alone(model, ids_of(text)) for text in TEXTS], lambda a, b, c, d: a | (b & (c >> d)), 5)
    actual = PromptArrayGenerator(model, word_tokenizer())(PROMPT, max_length=5, output_token_ids=True)
    assert actual.tolist() == [expected]


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind not in SHARE_NOTHING])
def test_the_prefix_is_read_once_and_so_is_a_repeated_variant(kind):
    model = text_model(kind)
    with recorded(model) as calls:
        PromptArrayGenerator(model, word_tokenizer())(f"{PREFIX} {{w6|w7|w8|w7}}", num_return_sequences=2, max_length=2)
    assert [tuple(ids.shape) for ids in calls] == [(1, 13), (3, 1), (6, 1)]


def test_the_prefix_is_found_on_tokens_and_not_on_characters():
    model = text_model()
    with recorded(model) as calls:
        PromptArrayGenerator(model, word_tokenizer())(f"{PREFIX} w1{{0|1}}", max_length=1)
    assert calls[1].tolist() == [[10], [11]]


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "mamba"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_custom_generate_equals_plain_passes(kind, use_cache):
    model, array = text_model(kind), expand(PROMPT)
    inputs = word_tokenizer()(
        [f"<s> {text}" for text in array.texts], padding=True, padding_side="left", return_tensors="pt"
    )
    output = model.generate(
        **inputs, custom_generate=merged_decoding, prompt_array=array, max_new_tokens=5, use_cache=use_cache
    )
    expected = plain_greedy([alone(model, ids_of(text)) for text in TEXTS], lambda a, b, c, d: a | (b & (c >> d)), 5)
    assert output.tolist() == [inputs["input_ids"][0].tolist() + expected]
