"""What needs no vLLM. tests/in_vllm has the rest."""

import json
import re

import pytest
import torch

import leanvlm
import leanvlm_vllm
from leanvlm.integrations.vllm.settings import followed_pruning
from leanvlm.models.common.short_prompt import shorten_images
from leanvlm.models.families import FAMILIES
from leanvlm.models.vision.vision_encoder import MediaInput
from tests.toy_families import TOYS
from tests.toys import LlavaToy, assert_close


def stock_config(family, pruning):
    """As vLLM makes it of a stock checkpoint and `--hf-overrides`."""
    config = TOYS[family]().config()
    config.update({"pruning": pruning})
    return config


@pytest.mark.parametrize(
    ("family", "pruning", "reason", "method"),
    [
        ("llava", {"method": "sparsevlm"}, "between the language model's layers", "visionzip"),
        ("llava", {"method": "divprune", "renumber_positions": False}, "consecutive positions", "divprune"),
        ("llava", {"method": "random"}, "after the vision encoder", "visionzip"),
        ("idefics3", {"method": "fastv", "tower": {"tiles": 2}}, "between the language model's layers", "auto"),
        ("qwen3_vl", {"method": "visionzip"}, "after the vision encoder", "pixelprune"),
        ("qwen2_5_vl", {"method": "pixelprune", "tower": {"reuse_below": 0.1}}, "is for video", "pixelprune"),
    ],
)
def test_a_refusal_names_the_reason_and_settings_that_work(family, pruning, reason, method):
    with pytest.raises(leanvlm.InputError, match=reason) as refusal:
        followed_pruning(stock_config(family, pruning))
    nearest = json.loads(re.search("--hf-overrides '(.*)'", str(refusal.value))[1])["pruning"]
    assert followed_pruning(stock_config(family, nearest)).settings.method == method


@pytest.mark.parametrize("method", ["visionzip", "divprune"])
def test_each_image_keeps_what_it_keeps_alone_in_a_prompt(method):
    toy = LlavaToy()
    model, prompts = toy.lean({"method": method, "keep": 0.4}).model, [toy.prompt(seed=seed) for seed in range(2)]
    pruning = model.config.resolve_pruning()
    images = model.encode_batch(MediaInput("image", toy.pixel_values(prompts)), pruning.encoder)
    fields = (images.get(name) and torch.stack(images[name]) for name in ("attention_stats", "projector_inputs"))
    kept = shorten_images(pruning, toy.depth, torch.stack(images.pooler_output), *fields, model.project)
    for own, prompt in zip(kept, prompts, strict=True):
        assert_close(own, leanvlm.shorten_prompt(model, toy.inputs(prompt)).embeddings[3:-7])


def test_the_entry_point_names_every_converted_stock_family():
    named = {family: f"Lean{name}ForConditionalGeneration" for family, (name, _) in leanvlm_vllm.FAMILIES.items()}
    assert named == {family.name: family.model.__name__ for family in FAMILIES if family.stock_model}


def test_a_version_that_it_is_not_written_for_is_named():
    for version in ("0.19.1", "dev"):
        with pytest.raises(ImportError, match=f"written for vLLM 0.32 to 0.36, and this is {version}"):
            leanvlm_vllm.require_fit(version)
    with pytest.warns(UserWarning, match="this is 0.40.0rc1"):
        leanvlm_vllm.require_fit("0.40.0rc1")
