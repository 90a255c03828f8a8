"""Pushing through huggingface_hub, to a stand-in server."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch

import leanvlm
from leanvlm.cli.main import main
from tests.remote import run_without_leanvlm
from tests.stand_in_hub import TOKEN, USER
from tests.toys import LlavaToy, SmallVLMToy, assert_close, tokenizer

LOAD_BY_NAME = """
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(sys.argv[1], trust_remote_code=True)
torch.save(model(**torch.load("inputs.pt")).logits, "logits.pt")
print(type(AutoProcessor.from_pretrained(sys.argv[2], trust_remote_code=True)).__name__)
"""


@pytest.fixture(autouse=True)
def _a_stock_checkpoint(tmp_path):
    LlavaToy().save(tmp_path / "stock")


def files(folder):
    """The card differs on the Hub."""
    return {path.name: ANY if path.name == "README.md" else path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_what_was_pushed_loads_by_name_without_leanvlm(hub, tmp_path, capfd):
    assert main(["convert", "stock", "out", "--keep", "0.4", "--push", "lean", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["pushed"] == f"{hub.url}/{USER}/lean"
    assert (hub.repositories[f"{USER}/lean"], hub.private[f"{USER}/lean"]) == (files(tmp_path / "out"), True)
    own = SmallVLMToy().processor(tokenizer(SmallVLMToy.image_token))
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "private_notes.py").write_text("")
    own.save_pretrained("own", push_to_hub=True, repo_id="lab/processor")
    assert hub.repositories["lab/processor"].keys() == files(tmp_path / "own").keys() - {"private_notes.py"}
    inputs = LlavaToy().inputs(LlavaToy().prompt())
    torch.save(inputs, "inputs.pt")
    assert run_without_leanvlm(LOAD_BY_NAME, f"{USER}/lean", "lab/processor", folder=tmp_path) == "SmallVLMProcessor\n"
    assert_close(torch.load("logits.pt"), LlavaToy().lean({"keep": 0.4})(**inputs).logits)


def test_the_cards_example_pins_the_commit_that_holds_the_code(hub, tmp_path):
    leanvlm.push(leanvlm.convert("stock", "out"), "lab/lean")
    card = hub.repositories["lab/lean"]["README.md"].decode()
    repository, revision = re.search(r'repository = "(.*?)".*\nrevision = "(.*?)"', card).groups()
    assert (repository, len(revision), card.count("revision=revision")) == ("lab/lean", 40, 2)
    assert 'repository = "out"' in (tmp_path / "out" / "README.md").read_text()


def test_a_repository_is_replaced_only_with_force(hub, tmp_path, capfd):
    before = {"model.safetensors.index.json": b"{}", "results.md": b"mine"}
    hub.repositories["lab/lean"], hub.private["lab/lean"] = dict(before), True
    assert main(["convert", "stock", "out", "--push", "lab/lean"]) == 2
    assert "holds files" in capfd.readouterr().err
    assert (hub.repositories["lab/lean"], (tmp_path / "out").exists()) == (before, False)
    assert main(["convert", "stock", "out", "--push", "lab/lean", "--force", "--public"]) == 0
    assert hub.repositories["lab/lean"] == files(tmp_path / "out") | {"results.md": b"mine"}
    leanvlm.push("out", "lab/open", public=True)
    assert hub.private == {"lab/lean": True, "lab/open": False}


@pytest.mark.parametrize(
    ("flags", "token", "said"),
    [
        (["--push", "lean"], "hf_wrong", "hf auth login"),
        (["--push", "a/b/c"], TOKEN, "Repo id"),
        (["--public"], TOKEN, "--push"),
    ],
)
def test_mistakes_come_before_the_conversion(hub, tmp_path, capfd, monkeypatch, flags, token, said):
    monkeypatch.setenv("HF_TOKEN", token)
    capfd.readouterr()
    assert main(["convert", "stock", "out", *flags]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert said in line
    assert (hub.repositories, (tmp_path / "out").exists()) == ({}, False)


def test_force_replaces_the_model_and_what_would_shadow_it_and_nothing_else(hub, tmp_path, monkeypatch):
    kept = ["checkpoint-500/model.safetensors", "checkpoint-500/config.json", "scripts/train.py", "training_args.bin"]
    kept += ["train.py", "train_config.json", "probe.safetensors", "onnx/chat_template.jinja", "old/pytorch_model.bin"]
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    stale += ["preprocessor_config.json", "chat_template.json", "special_tokens_map.json"]
    hub.repositories["lab/lean"] = dict.fromkeys([*kept, *stale, "config.json", "adapter_config.json"], b"old")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.warns(UserWarning, match="still holds adapter_config.json"):
        leanvlm.push(leanvlm.convert("stock", "out"), "lab/lean", force=True, token=TOKEN)
    assert hub.repositories["lab/lean"] == files(tmp_path / "out") | dict.fromkeys(
        [*kept, "adapter_config.json"], b"old"
    )


@pytest.mark.parametrize("public", [False, True])
def test_after_a_failed_upload_the_hint_does_the_same(hub, tmp_path, capfd, public):
    hub.is_full = True
    if public:
        hub.repositories[f"{USER}/lean"] = {"model.safetensors.index.json": b"{}"}
    assert main(["convert", "stock", "my out", "--push", "lean", *["--public", "--force"] * public]) == 2
    words = shlex.split(capfd.readouterr().err.split("`")[1])
    hub.is_full, hub.private = False, {}
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([Path(sys.executable).with_name(words[0]), *words[1:]], env=environment, check=True)
    assert (hub.repositories[f"{USER}/lean"], hub.private[f"{USER}/lean"]) == (files(tmp_path / "my out"), not public)
