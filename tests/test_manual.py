"""The manual's examples run as they are written. Folders named like the Hub's models hold toy ones.

The examples of batches, chat, prompt arrays and serving have tests of their own.
"""

import re
import shlex
from pathlib import Path

import pytest
import torch

import leanvlm
from leanvlm.cli.main import build_parser, main
from leanvlm.models.families import FAMILIES
from tests.conversions.test_assembly import save_llama, save_tower
from tests.qwen_toys import page, save_published
from tests.sounds import babble, wav
from tests.toolkit.requesting import save_speller
from tests.toys import Idefics3Toy

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

pytestmark = pytest.mark.usefixtures("generic_cpu_kernel")


def blocks(name, language, *sections):
    """Those of the page, or of these of its sections."""
    text = PAGES[name].read_text()
    text = (
        "".join(re.search(rf"^## {one}\n.*?(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[0] for one in sections) or text
    )
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(name, *sections):
    text = "".join(blocks(name, "sh", *sections))
    lines = [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]
    return [words[1:] for words in lines if words[:1] == ["leanvlm"]]


def run(name, *sections):
    names = {"__name__": __name__}
    exec("".join(blocks(name, "python", *sections)), names)
    return names


@pytest.fixture(autouse=True)
def _a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page(64, 48).save("photo.jpg")


@pytest.fixture
def smolvlm():
    folder = Idefics3Toy().save(Path(SMOLVLM))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "pad_token_id": 0}')
    return folder


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere_and_commands_parse(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / (target or name)
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], target
    for words in commands(name):
        assert build_parser().parse_args(words).command == words[0]


def test_every_page_with_python_is_run():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in PAGES if blocks(name, "python") and f'{name}"' not in tests] == []


def test_every_class_that_the_manual_names_exists():
    names = re.findall(r"`(\w+)`", PAGES["models.md"].read_text().partition("## Classes")[2].partition("\n## ")[0])
    classes = {kind.__name__ for family in FAMILIES for kind in (family.model, family.backbone, family.config)}
    assert classes < {*names} <= {"leanvlm", *leanvlm.__all__}


def test_quick_start(smolvlm):
    Path("scans").mkdir()
    page(64, 48).save("scans/1.png")
    for words in commands("quick-start.md"):
        assert main(words + ["--max-new-tokens", "2"] * (words[0] != "convert")) == 0, words
    assert run("quick-start.md")["engine"].pruning.method == "auto"


def test_readme(smolvlm, capfd):
    assert [*map(main, commands("README.md"))] == [0, 0]
    answer = capfd.readouterr().out.split()[:16]
    assert leanvlm.load("smolvlm-lean").config.pruning == run("README.md")["engine"].model.config.pruning
    assert capfd.readouterr().out.split()[:4] == answer[:4]


def test_engine(capfd):
    save_speller(Path(SMOLVLM))
    names = run("python.md", "The engine")
    assert f'\n{names["reply"].text}{{"animal": "' in capfd.readouterr().out
    assert [len(reply.report.visual) > 0 for reply in names["replies"]] == [True, False]


def test_usage(smolvlm):
    names = run("python.md", "The model")
    assert len(names["output"].pruning[0].visual) == len(names["prompt"].report.visual) > 0


def test_tower(smolvlm):
    assert run("methods.md")["model"].config.pruning["tower"]


def test_architecture(smolvlm):
    names, toy = run("CONTRIBUTING.md"), Idefics3Toy()
    assert len(names["encoded"].boxes) == len(names["encoded"].features)
    inputs = toy.inputs(toy.prompt())
    (report,) = (
        names["model"].generate(**inputs, pruning=names["Largest"](), max_new_tokens=1, output_pruning=True).pruning
    )
    sizes = toy.stock()(**inputs, output_hidden_states=True).hidden_states[2][0, report.visual].norm(dim=1)
    assert torch.equal(report.stages[0].kept, report.visual[sizes.topk(18).indices].sort().values)


def test_devices(smolvlm):
    layers = run("deploying.md", "One model on several devices")["model"].get_decoder().layers
    assert [layer.mlp.up_proj.weight.is_meta for layer in layers] == [False] * 3 + [True] * 5


def test_quantization(smolvlm):
    pytest.importorskip("bitsandbytes")
    assert run("deploying.md", "Quantized weights")["model"].is_loaded_in_4bit
    (words,) = commands("deploying.md", "Quantized weights")
    assert main([*words, "--max-new-tokens", "2"]) == 0


@torch.enable_grad()
def test_ecosystem(smolvlm):
    learnt = [
        weight
        for name, weight in run("python.md", "With transformers' other tools")["model"].named_parameters()
        if "lora_B" in name
    ]
    assert learnt and all(weight.any() for weight in learnt)


def test_the_commands_on_images(smolvlm):
    """Those that name another model, or time one, are only parsed."""
    for seed, name in enumerate(("chart.png", "receipt.jpg")):
        page(64, 48, seed).save(name)
    Path("scans").mkdir()
    page(64, 48).save("scans/1.png")
    line = '{"image": "%s", "question": "w20"}\n'
    for name in ("questions", "receipts", "charts"):
        Path(f"{name}.jsonl").write_text("".join(line % image for image in ("photo.jpg", "chart.png", "receipt.jpg")))
    listed = commands("commands.md", "ask", "show") + commands("evaluating.md")
    chosen = [words for words in listed if not {"--model", "bench"} & {*words}] + commands("deploying.md")[:1]
    assert {words[0] for words in chosen} == {"ask", "show", "eval", "tune", "convert"}
    for words in chosen:
        assert main(words + ["--max-new-tokens", "2"] * (words[0] != "convert")) == 0, words


@torch.enable_grad()
def test_smallvlm():
    save_tower("tower")
    save_llama("llama")
    untrained = leanvlm.load(leanvlm.assemble("tower", "llama", "untrained"))
    run("smallvlm.md")
    assert not torch.equal(leanvlm.load("trained").lm_head.weight, untrained.lm_head.weight)


def test_megrezo(converted_megrez, capfd):
    Path("megrez").symlink_to(converted_megrez)
    Path("question.wav").write_bytes(wav(babble(1)))
    model = run("megrezo.md")["model"]
    messages = [{"role": "user", "content": {"image": "photo.jpg", "audio": "question.wav"}}]
    assert capfd.readouterr().out == model.chat(messages, max_new_tokens=32) + "\n"


def test_retrieval():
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
