"""The Python examples of these pages run as they are written, on toy models."""

import re
from pathlib import Path

import pytest
import torch

import leanvlm
from leanvlm.cli.main import main
from tests.conversions.test_assembly import save_llama, save_tower
from tests.qwen_toys import page, save_published
from tests.sounds import babble, wav

DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page(64, 48).save("photo.jpg")

    def run_page(name):
        names = {}
        exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)), names)
        return names

    return run_page


@torch.enable_grad()
def test_smallvlm(run):
    save_tower("tower")
    save_llama("llama")
    untrained = leanvlm.load(leanvlm.assemble("tower", "llama", "untrained"))
    run("smallvlm.md")
    assert not torch.equal(leanvlm.load("trained").lm_head.weight, untrained.lm_head.weight)


def test_megrezo(run, converted_megrez, capfd):
    Path("megrez").symlink_to(converted_megrez)
    Path("question.wav").write_bytes(wav(babble(1)))
    model = run("megrezo.md")["model"]
    messages = [{"role": "user", "content": {"image": "photo.jpg", "audio": "question.wav"}}]
    assert capfd.readouterr().out == model.chat(messages, max_new_tokens=32) + "\n"


def test_retrieval(run):
    leanvlm.convert(save_published(Path("source")), "retriever")
    Path("scans").mkdir()
    for number in (1, 2):
        page(64, 96, number).save(f"scans/{number}.png")
    assert main(["index", "scans", "--model", "retriever", "--out", "index", "--dtype", "float32"]) == 0
    names = run("retrieval.md")
    vectors = torch.tensor([point["vector"] for point in names["points"]]).float()
    best = names["points"][torch.cosine_similarity(vectors, torch.tensor(names["query"])[None].float()).argmax()]
    (hit,) = names["index"].search(names["query"], top=1)
    assert best["payload"] == {"file": str(hit.file), "page": 1, "box": hit.box}
