"""Handing videos to a processor. A stand-in records them, and shows LLaVA the frames as images."""

import json
from io import StringIO

import pytest
from PIL import Image
from transformers import LlavaProcessor
from transformers.video_utils import make_batched_metadata, make_batched_videos

import leanvlm
from leanvlm.processors.media.video_reading import read_video
from tests.processors.films import film, numbers
from tests.toolkit.requesting import batch_command, model_flags, read_lines, write_lines

TEMPLATE = (
    "{% for message in messages %}w10 {% for part in message['content'] %}"
    "{{ '<video>' if part['type'] == 'video' else part['text'] }} {% endfor %}{% endfor %}w11"
)


@pytest.fixture
def watched(monkeypatch, llava, here):
    """The frames' numbers and times of each video that reaches the processor."""
    seen = []

    class Watching(LlavaProcessor):
        video_token = "<video>"

        def __call__(self, text, images, videos, video_metadata, do_sample_frames, **options):
            assert (images, do_sample_frames) == (None, False)
            videos = make_batched_videos(videos)
            for frames, metadata in zip(videos, make_batched_metadata(videos, video_metadata), strict=True):
                seen.append((numbers(frames), [round(time, 2) for time in metadata.timestamps]))
            text = [one.replace("<video>", "<image> " * len(videos[0])) for one in text]
            return super().__call__([frame for frames in videos for frame in frames], text, **options)

    processor = Watching.from_pretrained(llava, chat_template=TEMPLATE)
    monkeypatch.setattr("leanvlm.engine.engine.load_processor", lambda _: processor)
    monkeypatch.setattr(leanvlm.LeanLlavaConfig, "supports_video", True)
    film("a.mp4")
    film("b.mkv", 21, rate=5)
    return seen


def test_ask_batch_and_chat_hand_over_frames_with_their_times(cli, llava, watched, monkeypatch):
    flags = *model_flags(llava), "--frames", 3
    answers = [cli("ask", "--video", name, "w20", *flags)[1].strip() for name in ("a.mp4", "b.mkv")]
    expected = [([0, 30, 60], [0, 3, 6]), ([0, 10, 20], [0, 2, 4])]
    assert watched == expected
    write_lines([{"videos": ["a.mp4"], "question": "w20"}, {"video": "b.mkv", "question": "w20"}])
    cli(*batch_command(llava, "--frames", 3))
    assert ([one["answer"] for one in read_lines()], watched) == (answers, 2 * expected)
    assert "other settings: frames" in cli(*batch_command(llava, "--frames", 2))[2]
    monkeypatch.setattr("sys.stdin", StringIO("w20"))
    assert json.loads(cli("ask", "--chat", "--video", "a.mp4", *flags, "--json")[1])["answer"] == answers[0]
    monkeypatch.setattr("leanvlm.engine.engine.load_processor", LlavaProcessor.from_pretrained)
    for place, frame in enumerate(read_video("a.mp4", 3).frames):
        Image.fromarray(frame).save(f"{place}.png")
    assert cli("ask", "0.png", "1.png", "2.png", "w20", *flags)[1].strip() == answers[0]


def test_mistakes(cli, llava, watched, monkeypatch):
    for words, reason in [
        ([], "required: QUESTION"),
        (["w20 <video>"], "contains <video>, the model's own mark for a video"),
        (["w20", "--max-video-seconds", 6], "a.mp4 is longer than 6 seconds"),
        (["w20", "--frames", 60], "the model reads 2048"),
    ]:
        status, _, said = cli("ask", "--video", "a.mp4", *words, "--model", llava)
        assert (status, said.count("\n"), reason in said) == (2, 1, True), said
    monkeypatch.setattr(leanvlm.LeanLlavaConfig, "supports_video", False)
    assert "takes no video" in cli("ask", "--video", "a.mp4", "w20", "--model", llava)[2]
