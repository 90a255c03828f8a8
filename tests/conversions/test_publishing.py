"""Pushing through huggingface_hub, to a stand-in server."""

import json
from threading import Thread

import pytest
import torch
from huggingface_hub import HfApi, constants
from transformers.utils import hub as transformers_hub

import leanvlm
from leanvlm.cli.main import main
from tests.remote import run_without_leanvlm
from tests.stand_in_hub import TOKEN, USER, StandInHub
from tests.toys import LlavaToy, SmallVLMToy, assert_close, tokenizer

LOAD_BY_NAME = """
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(sys.argv[1], trust_remote_code=True)
torch.save(model(**torch.load("inputs.pt")).logits, "logits.pt")
print(type(AutoProcessor.from_pretrained(sys.argv[2], trust_remote_code=True)).__name__)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Everything that talks to the Hub, here and in child processes, gets the stand-in's address."""
    with StandInHub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 0}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        for name, value in {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(transformers_hub, "_hf_api", HfApi(server.url))
        monkeypatch.chdir(tmp_path)
        LlavaToy().save(tmp_path / "stock")
        yield server
        server.shutdown()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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


def test_a_repository_is_replaced_only_with_force(hub, tmp_path, capfd):
    before = {"model.safetensors.index.json": b"{}", "old.py": b"", "results.md": b"mine"}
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


def test_a_failed_upload_keeps_the_folder(hub, capfd):
    hub.is_full = True
    assert main(["convert", "stock", "out", "--push", "lean"]) == 2
    assert f"hf upload {USER}/lean" in capfd.readouterr().err
    assert leanvlm.load("out").config.pruning["method"] == "auto"
