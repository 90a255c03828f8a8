import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from transformers.models.auto import modeling_auto

import leanvlm
from leanvlm.conversions import repository
from leanvlm.models.families import find_family
from tests.remote import run_without_leanvlm
from tests.toy_families import only_on
from tests.toys import assert_close

SAVED_AGAIN = ("llava", "smallvlm", "megrezo", "qwen3_vl")  # the families that differ in how their code is laid out
LOAD_SAVE_LOAD = """
import os
from importlib.util import find_spec

import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM, AutoProcessor

inputs, results = torch.load("inputs.pt"), []
if find_spec("torchvision") or "video_processor" not in open("converted/processor_config.json").read():
    AutoProcessor.from_pretrained("converted", trust_remote_code=True).save_pretrained("processor")
    again = type(AutoProcessor.from_pretrained("processor", trust_remote_code=True))
    assert again.__module__.startswith("transformers.") != any(name.endswith(".py") for name in os.listdir("processor"))
for name in sys.argv[1:]:
    auto = AutoModelForMultimodalLM if name.startswith("converted") else AutoModelForImageTextToText
    model = auto.from_pretrained(name, trust_remote_code=True)
    backbone = AutoModel.from_pretrained(name, trust_remote_code=True)
    tokens = model.generate(**inputs, max_new_tokens=4, pruning={"keep": 0.7})
    results.append((model(**inputs).logits, model.lm_head(backbone(**inputs).last_hidden_state), tokens))
    model.save_pretrained(name + "-again")
torch.save(results, "results.pt")
"""


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def auto_classes_of(toy):
    """Those that transformers has for the stock model, or else for one like it."""
    like = type(toy.config()) if find_family(toy.family).stock_model else transformers.SmolVLMConfig
    autos = {name: auto for name, auto in vars(modeling_auto).items() if name.startswith("AutoModel")}
    names = {name for name, auto in autos.items() if like in auto._model_mapping}
    same = autos["AutoModel"]._model_mapping[like], autos["AutoModelForMultimodalLM"]._model_mapping[like]
    names = {name for name in names if autos[name]._model_mapping[like] in same}  # Qwen3.5 has other heads too
    return names | ({"AutoModelForCausalLM"} if toy.family == "megrezo" else set())


@pytest.mark.every_family
def test_every_auto_class_of_the_stock_model_gives_ours(toy, checkpoint, tmp_path):
    family, out = find_family(toy.family), leanvlm.convert(checkpoint, tmp_path / "out")
    assert "AutoModelForMultimodalLM" in auto_classes_of(toy)
    for name in auto_classes_of(toy):
        model = getattr(transformers, name).from_pretrained(out)
        assert type(model) is (family.backbone if name == "AutoModel" else family.model)
        assert model.config.auto_map[name].endswith(f".{type(model).__name__}")


@pytest.mark.slow(cases=1)
@pytest.mark.every_family
def test_repositories_load_without_leanvlm_and_still_do_after_saving(toy, checkpoint, tmp_path):
    inputs, model = toy.inputs(*toy.mixed_rows()), leanvlm.load(checkpoint, {"keep": 0.4})
    torch.save(inputs, tmp_path / "inputs.pt")
    leanvlm.convert(checkpoint, tmp_path / "converted", {"keep": 0.4})
    model.save_pretrained(tmp_path / "saved")
    logits, tokens = model(**inputs).logits, model.generate(**inputs, max_new_tokens=4, pruning={"keep": 0.7})
    rounds = [["converted", "saved"], ["converted-again", "saved-again"]]
    for names in rounds if toy.family in SAVED_AGAIN else rounds[:1]:
        run_without_leanvlm(LOAD_SAVE_LOAD, *names, folder=tmp_path)
        assert_close(torch.load(tmp_path / "results.pt"), [(logits, logits, tokens)] * 2)


def test_what_a_repository_holds(toy, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (source / "LICENSE").write_text("terms")
    written = files(leanvlm.convert(source, tmp_path / "deep" / "out", {"retained_tokens": 64}))
    assert written["model.safetensors"] == (source / "model.safetensors").read_bytes()
    assert written["LICENSE"] == b"terms"
    config = json.loads(written["config.json"])
    assert (config["leanvlm_format"], config["pruning"]["retained_tokens"]) == (2, 64)
    assert config["auto_map"].keys() == {"AutoConfig", *auto_classes_of(toy)}
    card = ModelCard(written["README.md"].decode())
    assert card.data.license == "apache-2.0"
    assert "2410.04417" in card.text
    listed = re.findall(r"^\| `(.*)` \| \S.* \|$", card.text, re.MULTILINE)
    assert listed == sorted(name for name in written if name.endswith(".py"))
    assert not [name for name, content in written.items() if str(tmp_path).encode() in content]


@pytest.mark.parametrize("stored_as", ["shards", "pickle"])
def test_other_ways_to_store_weights(toy, checkpoint, tmp_path, stored_as):
    source = shutil.copytree(checkpoint, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    if stored_as == "shards":
        leanvlm.load(checkpoint).save_pretrained(source, max_shard_size="100KB")
    else:
        torch.save(toy.stock().state_dict(), source / "pytorch_model.bin")
    out = leanvlm.convert(source, tmp_path / "out")
    torch.testing.assert_close(leanvlm.load(out, use_safetensors=True).state_dict(), toy.stock().state_dict())


def test_a_converted_repository_converts_again(checkpoint, tmp_path):
    first = leanvlm.convert(checkpoint, tmp_path / "first", {"keep": 0.4})
    assert leanvlm.load(leanvlm.convert(first, tmp_path / "second")).config.pruning["keep"] == 0.4


@only_on("llava")
def test_nothing_is_overwritten_without_force(checkpoint, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--force"):
        leanvlm.convert(checkpoint, tmp_path / "out")
    with pytest.raises(FileExistsError, match="is a file"):
        leanvlm.convert(checkpoint, tmp_path / "out" / "notes.txt", force=True)
    assert files(tmp_path / "out") == {"notes.txt": b"mine"}
    assert "notes.txt" not in files(leanvlm.convert(checkpoint, tmp_path / "out", force=True))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@only_on("llava")
def test_force_never_replaces_the_source_or_the_current_folder(checkpoint, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoint, tmp_path / "models" / "source")
    monkeypatch.chdir(tmp_path)
    for origin, out, reason in [(source, source, "source"), (source, "models", "source"), (checkpoint, ".", "current")]:
        with pytest.raises(ValueError, match=f"would replace the {reason}"):
            leanvlm.convert(origin, out, force=True)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("moment", ["writing", "renaming"])
@only_on("llava")
def test_a_failure_leaves_things_as_they_were(checkpoint, tmp_path, monkeypatch, exists, moment):
    def interrupt(*_):
        raise KeyboardInterrupt

    if exists:
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes.txt").write_text("mine")
    before, rename = sorted(tmp_path.rglob("*")), Path.rename
    if moment == "writing":
        monkeypatch.setattr(repository, "model_card", interrupt)
    else:
        monkeypatch.setattr(
            Path, "rename", lambda path, to: interrupt() if path.suffix == ".partial" else rename(path, to)
        )
    with pytest.raises(KeyboardInterrupt):
        leanvlm.convert(checkpoint, tmp_path / "out", force=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_source_without_a_processor(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "source", ignore=shutil.ignore_patterns("*processor*", "tokenizer*"))
    with pytest.raises(ValueError, match="Save one beside the weights"):
        leanvlm.convert(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()
