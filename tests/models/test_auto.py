"""What `auto` means for a checkpoint, on every way of opening it."""

import json
from unittest import mock

import pytest
import torch

import leanvlm
from leanvlm.evaluation.shapes import SHAPES
from leanvlm.models.families import find_family
from leanvlm.models.pruning.auto_recipe import lacks_evidence
from tests.toolkit.requesting import asking
from tests.toy_families import only_on
from tests.toys import RETILED, Idefics3Toy, assert_close, generate, step_logits, tokenizer


def auto_of(shape, **parts):
    """For the architecture of a real checkpoint, with some of its parts' fields changed."""
    config = SHAPES[shape].config()
    values = config.to_dict() | {"pruning": None}
    values |= {name: values[name] | fields for name, fields in parts.items()}
    return type(config).from_dict(values).pruning_settings()


@pytest.mark.every_family
def test_without_evidence_it_gives_the_stock_logits(toy):
    model, inputs = toy.lean({"method": "auto"}), toy.inputs(*toy.mixed_rows())
    settings = model.config.pruning_settings()
    assert lacks_evidence(settings) and model.config.pruning_settings(settings.to_dict()) == settings
    assert_close(step_logits(generate(model, inputs, 2)), step_logits(generate(toy.stock(), inputs, 2)))


def test_smolvlm_256m_keeps_its_grid_and_its_tokens():
    settings = auto_of("smolvlm-256m")
    tower = settings.tower
    assert (tower.merges, tower.keep_marks, settings.drops_tokens) == (True, True, False)
    assert not any((tower.tiles, tower.detail_loss, tower.scene_tiles, tower.in_processor))


def test_granite_docling_is_not_pruned_and_may_run_in_int8():
    settings = auto_of("smolvlm-256m", text_config={"vocab_size": 100352})
    assert (settings.tower, settings.drops_tokens) == (None, False)
    config = SHAPES["smolvlm-256m"].config()
    config.text_config.vocab_size = 100352
    assert config.keeps_score_in_int8
    config.text_config.hidden_size *= 2
    assert not config.keeps_score_in_int8


def test_llava_15_7b_gets_what_its_paper_scores():
    settings = auto_of("llava-1.5-7b")
    assert (settings.plan(576, 32), settings.renumber_positions) == (leanvlm.SparseVLM().plan(576, 32), True)


@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        ("smolvlm-256m", {"text_config": {"hidden_size": 1152, "num_hidden_layers": 32}}),
        ("smolvlm-256m", {"vision_config": {"hidden_size": 1152, "num_hidden_layers": 27}}),
        ("llava-1.5-7b", {"text_config": {"model_type": "mistral"}}),
        ("llava-1.5-7b", {"text_config": {"vocab_size": 128320}}),
        ("llava-1.5-7b", {"text_config": {"hidden_size": 5120, "num_hidden_layers": 40}}),
        ("llava-1.5-7b", {"vision_config": {"model_type": "siglip_vision_model"}}),
        ("qwen3-vl-2b", {}),
    ],
    ids=["larger decoder", "larger tower", "Mistral", "Llama 3", "13B", "SigLIP", "Qwen3-VL"],
)
def test_a_relative_does_not_borrow_the_evidence(shape, parts):
    assert lacks_evidence(auto_of(shape, **parts))


@only_on("idefics3", "smolvlm", "llava", "qwen3_5", "megrezo")
def test_every_way_of_opening_has_one_default(toy, checkpoint, with_evidence):
    by_class = find_family(toy.family).model.from_pretrained(checkpoint)
    expected = leanvlm.Engine(checkpoint, lazy=True).pruning
    assert expected.method == "auto" and lacks_evidence(expected) != by_class.config.tiled
    assert by_class.config.pruning_settings() == leanvlm.load(checkpoint).config.pruning_settings() == expected


@only_on("idefics3")
def test_a_saved_model_keeps_its_recipe_when_the_default_changes(toy, checkpoint, tmp_path, monkeypatch):
    model, inputs = find_family(toy.family).model.from_pretrained(checkpoint), toy.inputs(toy.prompt())
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["pruning"]["tower"]["lossless"]
    monkeypatch.setattr(type(model.config), "auto_recipe", {"tower": RETILED["tower"]})
    assert torch.equal(leanvlm.load(tmp_path)(**inputs).logits, expected)
    assert leanvlm.load(checkpoint).config.pruning["tower"]["scene_tiles"] == 2


def test_a_recipe_without_savings_takes_our_encoder_only_in_the_engine(monkeypatch):
    monkeypatch.setattr(leanvlm.LeanIdefics3Config, "auto_recipe", {"tower": None})
    toy = Idefics3Toy()
    engine = leanvlm.Engine(toy.lean({"method": "auto"}), processor=toy.processor(tokenizer()))
    tower = type(engine.model.model.vision_model)
    with mock.patch.object(tower, "run_groups", autospec=True, side_effect=tower.run_groups) as ours:
        stock = engine.answer(asking(1), pruning={"method": "none"}, max_new_tokens=8)
        generate(engine.model, engine.inputs([engine.dialogue(asking(1))]))
        assert not ours.called
        assert engine.answer(asking(1), max_new_tokens=8).token_ids == stock.token_ids
    assert ours.called and engine.pruning.tower == leanvlm.TowerSettings(lossless=True)
