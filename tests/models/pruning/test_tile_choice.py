"""VisionZip's choice by tile, at the budgets and layouts that its authors' code does not cover."""

import pytest
import torch

from tests.toy_families import LlavaNextToy
from tests.toys import Idefics3Toy, LlavaToy, assert_close, generate, step_logits, text


@pytest.mark.parametrize("keep", [0.02, 0.1, 0.6, 0.99])
@pytest.mark.parametrize("kind", [LlavaToy, LlavaNextToy, Idefics3Toy])
def test_rows_give_what_they_give_alone_at_any_budget(kind, keep):
    toy = kind(depth=2, tower_spread=0.5)
    model, rows = toy.lean({"method": "visionzip", "keep": keep}), toy.mixed_rows()
    together = generate(model, toy.inputs(*rows), 2, output_pruning=True)
    assert_close(step_logits(together), torch.cat([step_logits(generate(model, toy.inputs(row), 2)) for row in rows]))
    for report in together.pruning:
        for stage in report.stages:
            assert len({*stage.kept.tolist(), *stage.centres.tolist()}) == max(1, int(keep * len(report.visual)))


@pytest.mark.parametrize("kind", [LlavaToy, LlavaNextToy])
def test_adjacent_images_are_each_shortened_as_if_alone(kind):
    toy = kind(depth=2, tower_spread=0.5)
    model = toy.lean({"method": "visionzip", "keep": 14 / 36})

    def embeddings(*images):
        outputs = model(**toy.inputs(sum(images, text(2)) + text(1)), output_hidden_states=True)
        return outputs.hidden_states[0][0, 2:-1]

    both = embeddings(toy.image(0), toy.image(1))
    assert_close(both, torch.cat([embeddings(toy.image(seed)) for seed in range(2)]))


def test_the_class_token_gets_a_gradient():
    toy = LlavaToy(depth=2)
    model = toy.lean({"method": "visionzip", "keep": 1 / 36})  # only the class token stays
    model.config.vision_feature_layer = 0  # the embeddings, in which it has not mixed with the patches
    with torch.enable_grad():
        model(**toy.inputs(toy.prompt())).logits[0, -1].sum().backward()
    embeddings = model.model.vision_tower.embeddings
    assert embeddings.class_embedding.grad.any() and not embeddings.patch_embedding.weight.grad.any()
