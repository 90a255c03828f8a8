import json
import shutil
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import leanvlm
from leanvlm.models.decoder.pruning_layer import PruningLayer
from leanvlm.models.families import find_family
from leanvlm.models.qwen3_5.hybrid_decoder import HybridLayer
from tests.toy_families import HYBRIDS, TOYS, only_on


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.every_family
def test_a_stock_checkpoint_opens_as_it_is(toy, checkpoint):
    model, family = leanvlm.load(checkpoint, {"keep": 0.4}), find_family(toy.family)
    assert type(model) is family.model
    assert isinstance(model, family.stock_model or transformers.PreTrainedModel)
    kind = leanvlm.LeanLlamaDecoderLayer if toy.language_model == "llama" else PruningLayer
    kind = HybridLayer if toy.family in HYBRIDS else kind
    assert all(isinstance(layer, kind) for layer in model.get_decoder().layers)
    torch.testing.assert_close(model.state_dict(), toy.stock().state_dict(), atol=0, rtol=0)
    inputs = toy.inputs(toy.prompt())
    # A product may round by where its weights lie in memory, and these lie in the mapped file.
    assert torch.equal(deepcopy(model)(**inputs).logits, toy.lean({"keep": 0.4})(**inputs).logits)


def test_the_default_is_auto_unless_the_config_has_settings(toy, checkpoint, tmp_path):
    model = leanvlm.load(checkpoint)
    auto = toy.lean().config.pruning_settings({"method": "auto"}).to_dict()
    assert model.config.pruning == auto
    stock = transformers.AutoConfig.from_pretrained(checkpoint)
    if not hasattr(stock, "pruning"):
        assert leanvlm.load(checkpoint, config=stock).config.pruning == auto
    model.config.pruning = {"retained_tokens": 192}
    model.save_pretrained(tmp_path)
    for own in (leanvlm.load(tmp_path), leanvlm.load(checkpoint, config=model.config)):
        assert (own.config.pruning["method"], own.config.pruning["retained_tokens"]) == ("sparsevlm", 192)


def test_keywords_reach_from_pretrained(checkpoint):
    model, info = leanvlm.load(
        str(checkpoint), dtype=torch.float16, attn_implementation="eager", output_loading_info=True
    )
    assert model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.float16
    assert model.get_decoder().config._attn_implementation == "eager"
    assert not info["missing_keys"]
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.text_config.rms_norm_eps = 0.5
    assert leanvlm.load(checkpoint, config=config).get_decoder().norm.variance_epsilon == 0.5


@pytest.mark.parametrize("ours", [False, True])
def test_a_given_config_keeps_its_attention_and_is_not_changed(toy, checkpoint, ours):
    kind = find_family(toy.family).config if ours else transformers.AutoConfig
    config = kind.from_pretrained(checkpoint, attn_implementation="eager")
    before = config.to_dict()
    model = leanvlm.load(checkpoint, {"keep": 0.4}, config=config)
    assert (model.get_decoder().config._attn_implementation, model.config.pruning["keep"]) == ("eager", 0.4)
    assert config.to_dict() == before


@pytest.mark.every_family
def test_the_classes_take_a_stock_config(stock_toy):
    family, config = find_family(stock_toy.family), stock_toy.config()
    model = family.model._from_config(config, attn_implementation="eager")
    assert type(model.config) is type(family.backbone(config).config) is family.config
    assert model.get_decoder().config._attn_implementation == "eager"
    assert not hasattr(config, "pruning")
    with pytest.raises(ValueError, match=f"got a '{stock_toy.language_model}' one"):
        family.model(config.text_config)


def test_auto_classes_gain_ours_and_keep_the_stock_ones(toy, checkpoint, tmp_path):
    family = find_family(toy.family)
    leanvlm.load(checkpoint, leanvlm.SparseVLM(keep=0.4)).save_pretrained(tmp_path)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint)
    assert type(stock) is (family.stock_model or family.model)
    assert type(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)) is family.model
    assert type(transformers.AutoConfig.from_pretrained(tmp_path)) is family.config
    backbone = transformers.AutoModel.from_pretrained(tmp_path, pruning={"keep": 0.6})
    assert (type(backbone), backbone.config.pruning["keep"]) == (family.backbone, 0.6)
    torch.testing.assert_close(backbone.state_dict(), toy.stock().model.state_dict())
    assert leanvlm.load(tmp_path).config.pruning["keep"] == 0.4


LLAVA_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.image_newline": "image_newline",
}
QWEN_NAMES = {"model.language_model.": "model.", "lm_head.": "lm_head.", "model.visual.": "visual."}


@pytest.mark.parametrize("family", ["llava", "llava_next", "llava_onevision", "internvl", "qwen2_vl", "qwen2_5_vl"])
def test_the_older_tensor_names_on_the_hub(family, tmp_path):
    toy, prefixes = TOYS[family](), QWEN_NAMES if "qwen" in family else LLAVA_NAMES
    prefixes = prefixes | ({"model.vision_tower.": "vision_tower."} if family == "internvl" else {})
    weights = toy.stock().state_dict()
    older = {
        old + name.removeprefix(new): weights[name]
        for name in weights
        for new, old in prefixes.items()
        if name.startswith(new)
    }
    toy.config().save_pretrained(tmp_path)
    save_file(older, tmp_path / "model.safetensors")
    torch.testing.assert_close(leanvlm.load(tmp_path).state_dict(), weights, atol=0, rtol=0)


def test_qwen2_vls_older_flat_config(tmp_path):
    toy = TOYS["qwen2_vl"]()
    edit_config(toy.save(tmp_path), lambda config: config.update(config.pop("text_config"), model_type="qwen2_vl"))
    inputs = toy.inputs(toy.prompt())
    assert torch.equal(leanvlm.load(tmp_path, {"method": "none"})(**inputs).logits, toy.stock()(**inputs).logits)


@pytest.mark.parametrize("kind", ["model", "backbone"])
def test_the_experts_as_the_hub_stores_them(kind, tmp_path):
    toy = TOYS["qwen3_vl_moe"]()
    weights = toy.stock().state_dict()
    stored = {name: weight.mT.contiguous() if ".experts." in name else weight for name, weight in weights.items()}
    toy.config().save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    loaded = getattr(find_family(toy.family), kind).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.base_model.state_dict(), toy.stock().model.state_dict(), atol=0, rtol=0)
    assert loaded.config.text_config._experts_implementation == toy.stock().config.text_config._experts_implementation


@pytest.mark.parametrize("fault", ["missing", "unexpected", "of the wrong shape"])
def test_every_tensor_must_fit(folder, fault):
    weights = load_file(folder / "model.safetensors")
    name = next(name for name in weights if name.endswith("layers.3.mlp.up_proj.weight"))
    if fault == "missing":
        del weights[name]
    else:
        weights[name.replace("up_proj", "side_proj") if fault == "unexpected" else name] = torch.zeros(2, 2)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=rf"1 {fault} \(.*layers\.3\.mlp"):
        leanvlm.load(folder)


def test_cut_off_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        leanvlm.load(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda config: config.update(model_type="gpt2"), r"'gpt2' are not supported.*llava.*idefics3"),
        (lambda config: config.get("text_config", config).update(hidden_size="wide"), "config.json is not valid"),
        (lambda config: config.update(leanvlm_format=3, pruning={"new": 1}), "format 3.*Upgrade leanvlm"),
    ],
)
def test_configs_that_cannot_be_used(folder, change, reason):
    edit_config(folder, change)
    with pytest.raises(ValueError, match=reason):
        leanvlm.load(folder)


@only_on(*(name for name in TOYS if "qwen" not in name))  # Qwen-VL's stock configs take only their own
def test_another_language_model_is_refused(folder):
    edit_config(folder, lambda config: config.get("text_config", config).update(model_type="gemma"))
    with pytest.raises(ValueError, match=r"'gemma' (language|are not)"):
        leanvlm.load(folder)


def test_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        leanvlm.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        leanvlm.load(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(OSError, match=f"Cannot read the config of {tmp_path}"):
        leanvlm.load(tmp_path)


def test_format_1_keeps_its_meaning(toy, folder):
    stored = {
        "method": "sparsevlm",
        "keep": None,
        "renumber_positions": False,
        "retained_tokens": 128,
        "pruning_loc": [1, 3, 5],
        "prune_flag": True,
        "merge_flag": True,
    }
    model_type = toy.family if toy.family in ("smallvlm", "megrezo") else f"lean_{toy.family}"
    edit_config(folder, lambda config: config.update(model_type=model_type, leanvlm_format=1, pruning=stored))
    (report,) = leanvlm.load(folder)(**toy.inputs(toy.prompt()), output_pruning=True).pruning
    assert report.tokens_per_layer == [36, 36, 20, 20, 8, 8, 3, 3]
