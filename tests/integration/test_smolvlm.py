"""The real SmolVLM-256M-Instruct, downloaded from the Hub on first use."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import leanvlm
from leanvlm.cli.options import DEFAULT_MODEL
from leanvlm.models.kernels.int8_linear import has_vnni
from leanvlm.models.kernels.runtime import has_runtime
from leanvlm.processors.chat_inputs import chat_inputs
from tests.plain_sparsevlm import plain_logits, turn_of
from tests.remote import run_without_leanvlm
from tests.toys import SAMPLE_IMAGE, Sample

QUESTION = "What color is the roof of the house?"
STRIP = (0, 80, 768, 400)


@pytest.fixture(scope="module")
def model():
    return leanvlm.load(DEFAULT_MODEL, {"method": "sparsevlm"}, dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(DEFAULT_MODEL, size={"longest_edge": 1024})  # few tiles, to be quick


@pytest.fixture(scope="module")
def one_tile():
    return AutoProcessor.from_pretrained(DEFAULT_MODEL, do_image_splitting=False)


@pytest.fixture(scope="module")
def image():
    return Image.open(SAMPLE_IMAGE).convert("RGB")


@pytest.mark.slow
def test_logits_equal_the_stock_model_and_the_plain_version(model, one_tile, image):
    stock = AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    inputs = chat_inputs(one_tile, [([image], QUESTION)])
    assert torch.equal(model(**inputs, pruning={"method": "none"}).logits, stock(**inputs).logits)
    stock.set_attn_implementation({"text_config": "eager"})
    expected = plain_logits(stock, inputs, [turn_of(model, Sample(inputs["input_ids"][0]))])
    torch.testing.assert_close(model(**inputs).logits[0], expected, atol=5e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_batch_answers_as_its_rows_do_alone(model, one_tile, image):
    requests = [
        ([image.crop(STRIP)], QUESTION),
        ([], "What is the capital of France?"),
        ([image.crop((520, 280, 768, 400))], "Read it."),
    ]

    def answers(*rows):
        inputs = chat_inputs(one_tile, rows)
        tokens = model.generate(**inputs, max_new_tokens=10)[:, inputs["input_ids"].shape[1] :]
        return one_tile.batch_decode(tokens, skip_special_tokens=True)

    together = answers(*requests)
    assert together == [answers(request)[0] for request in requests]
    assert "Paris" in together[1]


@pytest.mark.slow
def test_fewer_tiles_give_the_logits_of_the_processors_smaller_prompt(model, processor, image):
    image = image.crop(STRIP)
    inputs = chat_inputs(AutoProcessor.from_pretrained(DEFAULT_MODEL), [([image], QUESTION)])
    outputs = model(**inputs, pruning={"method": "downscale"})
    smaller = chat_inputs(processor, [([image], QUESTION)])
    assert torch.equal(inputs["input_ids"][outputs.logits.any(-1)], smaller["input_ids"][0])
    ours, theirs = outputs.logits[0, -1], model(**smaller, pruning={"method": "none"}).logits[0, -1]
    torch.testing.assert_close(ours.softmax(0), theirs.softmax(0), atol=0.05, rtol=0)


@pytest.mark.slow
def test_auto_reads_small_print(model):
    page = Image.new("RGB", (900, 1400), "white")
    ImageDraw.Draw(page).text((380, 900), "Locker code: 7391", "black", ImageFont.load_default(18))
    processor = AutoProcessor.from_pretrained(DEFAULT_MODEL)
    inputs = chat_inputs(processor, [([page], "What is the locker code?")])
    tokens = model.generate(**inputs, pruning={"method": "auto"}, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert "7391" in processor.decode(tokens)


def test_the_demo(monkeypatch):
    monkeypatch.delenv("LEANVLM_OPENVINO")
    command = [sys.executable, "-m", "leanvlm", "ask", SAMPLE_IMAGE, QUESTION, "--json"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(finished.stdout)
    assert re.search(r"\bred\b", result["answer"].lower())
    assert result["pruning"]["method"] == "auto"
    assert result["quantize"] == ("int8" if has_runtime() and has_vnni() and result["device"] == "cpu" else None)
    assert result["tower_keep"] < 0.6 and result["tokens_kept"] == result["visual_tokens"]


@pytest.mark.slow
def test_the_model_cards_example_answers_without_leanvlm(tmp_path):
    repository = leanvlm.convert(DEFAULT_MODEL, tmp_path / "smol", {"keep": 0.5})
    settings = json.loads((repository / "processor_config.json").read_text())
    settings["image_processor"]["size"]["longest_edge"] = 512  # one tile, to be quick
    (repository / "processor_config.json").write_text(json.dumps(settings))
    config = repository / "config.json"
    config.write_text(config.read_text().replace('"bfloat16"', '"float32"'))  # many CPUs only emulate it
    card = (repository / "README.md").read_text()
    assert f"base_model: {DEFAULT_MODEL}" in card
    assert "license: apache-2.0" in card
    shutil.copy(SAMPLE_IMAGE, tmp_path / "photo.png")
    example = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    out = run_without_leanvlm(example + "print(type(model).__name__, model.config.pruning['keep'])", folder=tmp_path)
    assert "house" in out.lower()
    assert out.endswith("LeanIdefics3ForConditionalGeneration 0.5\n")
