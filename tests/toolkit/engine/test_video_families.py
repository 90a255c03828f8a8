"""Video through each family's own processor."""

import json

import pytest

import leanvlm
from tests.processors.films import film
from tests.toolkit.requesting import batch_command, model_flags, picture, read_lines, write_lines
from tests.toy_families import only_on
from tests.toys import answer_text

WATCHING = "llava_onevision", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl"
pytestmark = [pytest.mark.usefixtures("here"), only_on(*WATCHING)]


def test_unpruned_it_is_the_stock_answer(cli, toy, checkpoint):
    video, processor = leanvlm.read_video(film("a.mp4"), 4), leanvlm.load_processor(checkpoint)
    chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "w20"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(
        text=text, videos=[video.frames], video_metadata=[video.metadata], do_sample_frames=False, return_tensors="pt"
    )
    expected = answer_text(processor, toy.stock().generate(**inputs, max_new_tokens=4)[0, -4:])
    asked = "ask", "--video", "a.mp4", "w20", "--frames", 4, *model_flags(checkpoint), "--json"
    status, out, said = cli(*asked, "--method", "none")
    assert status == 0, said
    assert json.loads(out)["answer"] == expected.strip()


def test_a_pruned_batch_answers_as_its_requests_do_alone(cli, checkpoint):
    film("a.mp4")
    film("b.mkv", 3, rate=5)
    picture(0).save("0.png")
    flags = "--frames", 4, "--keep", 0.5
    alone = [
        json.loads(cli("ask", *media, "w20", *flags, *model_flags(checkpoint), "--json")[1])["answer"]
        for media in (["--video", "a.mp4"], ["--video", "b.mkv"], ["--video", "a.mp4", "0.png"], ["0.png"])
    ]
    requests = [{"video": "a.mp4"}, {"video": "b.mkv"}, {"video": "a.mp4", "image": "0.png"}, {"image": "0.png"}]
    write_lines([request | {"question": "w20"} for request in requests])
    cli(*batch_command(checkpoint, *flags))
    assert [line.get("answer", line) for line in read_lines()] == alone
