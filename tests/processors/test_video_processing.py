"""Video without torchvision. The truth is from transformers 5.27.1 with torchvision 0.28 and num2words."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

import leanvlm
from leanvlm.processors.number_words import in_words
from leanvlm.processors.processing_idefics3 import choosing_tiles
from leanvlm.processors.video_processing import Qwen2VLVideoProcessor
from tests.processors.films import film
from tests.processors.stock_video import FAMILIES, VALUES, calls, frames, metadata, summary
from tests.qwen_toys import page
from tests.toy_families import only_on
from tests.toys import assert_close, tokenizer

GREY_LEVEL = 0.016  # after normalizing. CPUs may round a resampled pixel differently


def assert_as_stock(processor, family):
    if torch.__version__ < "2.12" and "smolvlm" in family.lower():
        pytest.skip("this torch has no Lanczos filter")
    if Version(transformers.__version__) < Version("5.27") and family == "qwen3_vl":
        pytest.skip("the stock processor rounds an odd number of frames in another way")
    stored = json.loads(VALUES.read_text())
    for name, call in calls(family).items():
        found, expected = summary(processor, call), stored[f"{family} {name}"]
        assert found.keys() == expected.keys()
        for output, (shape, values) in expected.items():
            close = pytest.approx(values, abs=GREY_LEVEL) if isinstance(values, list) else values
            assert found[output] == [shape, close], (name, output)


@only_on(*FAMILIES)
def test_it_gives_the_stock_outputs_and_is_saved_under_the_stock_names(toy, checkpoint, tmp_path):
    pickle.loads(pickle.dumps(leanvlm.load_processor(checkpoint))).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "processor_config.json").read_text())
    assert stored["processor_class"] == toy.processor_class
    assert stored["video_processor"]["video_processor_type"] == toy.video_settings()["video_processor_type"]
    toy.config().save_pretrained(tmp_path)
    assert_as_stock(leanvlm.load_processor(tmp_path), toy.family)


@only_on("qwen2_5_vl")
def test_a_processor_that_was_saved_without_its_part_for_video(toy, tmp_path):
    toy.processor(tokenizer(toy.image_token, video_token=toy.video_token)).save_pretrained(tmp_path)
    toy.config().save_pretrained(tmp_path)
    assert_as_stock(leanvlm.load_processor(tmp_path), toy.family)


@only_on("qwen2_5_vl")
def test_a_chat_template_reads_a_file(checkpoint, tmp_path):
    chat = [{"role": "user", "content": [{"type": "video", "path": str(film(tmp_path / "a.mp4", 12))}]}]
    inputs = leanvlm.load_processor(checkpoint).apply_chat_template(chat, tokenize=True, return_dict=True)
    assert inputs["video_grid_thw"].tolist() == [[6, 10, 22]]


@only_on("smolvlm")
@pytest.mark.parametrize("tower", [None, {"tiles": 2, "in_processor": True}], ids=["all tiles", "fewer"])
def test_smolvlm2_takes_any_mix_of_images_and_videos(toy, checkpoint, tower):
    """The truth is each item's own pixels, and each row alone."""
    processor, model = leanvlm.load_processor(checkpoint), toy.lean({"method": "none", "tower": tower})
    processor = choosing_tiles(processor, tower and leanvlm.TowerSettings(**tower), 4 * toy.side, keeps_prompt=True)
    image, short, long = page(90, 70), frames(2, 30, 20), frames(3, 9, 9)

    def inputs(*rows):
        texts = [" ".join("<image>" if one is image else "<video>" for one in row) + " w20 w21" for row in rows]
        videos = [one for row in rows for one in row if one is not image]
        media = {"videos": videos, "video_metadata": [metadata(len(one)) for one in videos]} if videos else {}
        images = [[one for one in row if one is image] for row in rows]
        media |= {"images": images} if any(images) else {}
        return processor(text=texts, **media, padding=True, padding_side="left", return_tensors="pt")

    rows = [short, image, long], [], [image], [long]
    batch = inputs(*rows)
    assert torch.equal(batch["pixel_values"][0], torch.cat([inputs([one])["pixel_values"][0] for one in rows[0]]))
    assert_close(model(**batch).logits[:, -1], torch.cat([model(**inputs(row)).logits[:, -1] for row in rows]))
    with pytest.raises(ValueError, match="2 <video> tokens and 1 videos"):
        processor(text="<video> <video>", videos=[short])


def test_qwen2s_older_bounds_and_what_is_refused():
    bounds = {"min_pixels": 3136, "max_pixels": 12544}
    for settings in (bounds, {"size": bounds}):
        assert dict(Qwen2VLVideoProcessor(**settings).size) == {"shortest_edge": 3136, "longest_edge": 12544}
    for options, reason in [
        ({"do_sample_frames": True, "num_frames": 8}, "8 frames cannot be taken from a video of 2"),
        ({"do_sample_frames": True, "fps": 2}, "own rate in video_metadata"),
        ({"resample": 4}, "cannot be resampled by BOX"),
    ]:
        with pytest.raises(ValueError, match=reason):
            Qwen2VLVideoProcessor()([np.zeros((2, 9, 9, 3), np.uint8)], **options)


def test_numbers_as_num2words_spells_them():
    assert [*map(in_words, (1, 16, 20, 64, 100, 101, 768, 1001, 1100, 21345))] == [
        *("one", "sixteen", "twenty", "sixty-four", "one hundred", "one hundred and one"),
        *("seven hundred and sixty-eight", "one thousand and one", "one thousand, one hundred"),
        "twenty-one thousand, three hundred and forty-five",
    ]
