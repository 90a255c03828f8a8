"""The real SmolVLM2-256M-Video-Instruct, downloaded from the Hub on first use."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import leanvlm
from leanvlm.cli.main import main
from leanvlm.processors.chat_inputs import chat_inputs
from tests.processors.test_video_processing import assert_as_stock
from tests.toys import SAMPLE_IMAGE

NAME, QUESTION = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "What color is the roof of the house?"


@pytest.mark.slow
def test_it_equals_the_stock_model_and_answers_when_pruned():
    model, processor = leanvlm.load(NAME, {"method": "auto"}, dtype=torch.float32), leanvlm.load_processor(NAME)
    processor.image_processor.size = {"longest_edge": 1024}  # five tiles, to be quick
    image = Image.open(SAMPLE_IMAGE).convert("RGB")
    inputs = chat_inputs(processor, [([image], QUESTION)])
    stock = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    processor.image_processor.do_image_splitting = False
    tile = chat_inputs(processor, [([image], QUESTION)])
    assert torch.equal(model(**tile, pruning={"method": "none"}).logits, stock(**tile).logits)
    outputs = model.generate(**inputs, max_new_tokens=12, output_pruning=True)
    assert "red" in processor.decode(outputs.sequences[0, inputs["input_ids"].shape[1] :]).lower()
    assert outputs.pruning[0].tower_keep < 0.7


def test_it_watches_a_video(tmp_path, capfd):
    image, film = Image.open(SAMPLE_IMAGE).convert("RGB"), str(tmp_path / "a.gif")
    image.save(film, save_all=True, append_images=[image.rotate(turn) for turn in (2, 4, 6)], duration=1000)
    assert main(["ask", "--video", film, QUESTION, "--model", NAME, "--frames", "3", "--max-new-tokens", "16"]) == 0
    assert "red" in capfd.readouterr().out.lower()


def test_its_processor_gives_the_stock_outputs_for_video():
    assert_as_stock(leanvlm.load_processor(NAME), NAME)
