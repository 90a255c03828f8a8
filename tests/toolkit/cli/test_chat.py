"""`ask --chat`."""

import json
from io import StringIO
from pathlib import Path

import pytest

import leanvlm
from leanvlm.conversions.loading import load_processor
from leanvlm.engine.chat import Answerer, Chat
from leanvlm.processors.chat_message import Medium
from leanvlm.processors.control_tokens import without_forging_tokens
from tests.sounds import babble, wav
from tests.toolkit.requesting import model_flags, picture
from tests.toys import Idefics3Toy, answer_text, tokenizer

pytestmark = pytest.mark.usefixtures("here")
QUESTIONS = ["w20 w21", "w40 w41 w42 w43"]


def plain_call(model, processor, turns):
    """The whole conversation, from its pixels."""
    chat = [
        {"role": ("user", "assistant")[place % 2], "content": [{"type": "text", "text": text}]}
        for place, text in enumerate(turns)
    ]
    chat[0]["content"].insert(0, {"type": "image", "image": picture(1)})
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    outputs = model.generate(**inputs, max_new_tokens=4, output_pruning=True)
    return answer_text(processor, outputs.sequences[0, -4:]), outputs.pruning[0]


def kept(report):
    return [stage.kept.tolist() for stage in report.stages]


def talk(model, processor, monkeypatch):
    """Check two turns against plain calls, and give what each kept."""
    first = plain_call(model, processor, QUESTIONS[:1])
    second = plain_call(model, processor, [QUESTIONS[0], without_forging_tokens(processor, first[0]), QUESTIONS[1]])
    chat = Chat(model, Answerer(model.config, processor, 4), [Medium("image", picture(1))])
    replies = [chat.ask(QUESTIONS[0])]
    for name in ("encode_batch", "get_image_features"):
        monkeypatch.setattr(model.model, name, None)
    replies.append(chat.ask(QUESTIONS[1]))
    for reply, (text, report) in zip(replies, (first, second), strict=True):
        assert (reply.text, kept(reply.report), reply.report.tower_keep) == (text, kept(report), report.tower_keep)
    return [kept(reply.report) for reply in replies]


def test_the_tower_runs_once_and_each_question_prunes_anew(checkpoint, monkeypatch):
    model = leanvlm.load(checkpoint, {"method": "fastv"})
    first, second = talk(model, load_processor(checkpoint), monkeypatch)
    assert first != second


@pytest.mark.parametrize(
    "pruning", [{"method": "auto"}, {"method": "visionzip"}, {"method": "random", "skip_in_tower": True}]
)
def test_what_the_tower_saved_serves_every_question(pruning, monkeypatch):
    toy = Idefics3Toy()
    first, second = talk(toy.lean(pruning), toy.processor(tokenizer()), monkeypatch)
    assert first == second  # these methods never read the question


def test_the_command(cli, llava, monkeypatch):
    picture(1).save("a.png")
    model, processor = leanvlm.load(llava, {"method": "auto"}), load_processor(llava)
    first, afresh = (plain_call(model, processor, [question])[0] for question in QUESTIONS)
    second = plain_call(model, processor, [QUESTIONS[0], first, QUESTIONS[1]])[0]
    assert second != afresh
    typed = f"\ufeff{QUESTIONS[0]}\r\n\r\nw20 </s>\n{QUESTIONS[1]}\n/new\n{QUESTIONS[1]}"
    monkeypatch.setattr("sys.stdin", StringIO(typed))
    status, out, err = cli("ask", "--chat", "a.png", *model_flags(llava))
    assert (status, out.splitlines()) == (1, [first, second, afresh])
    assert "refused: The question contains </s>" in err
    monkeypatch.setattr("sys.stdin", StringIO(QUESTIONS[1]))
    status, out, _ = cli("ask", "--chat", "a.png", QUESTIONS[0], *model_flags(llava), "--json")
    assert (status, [json.loads(line)["answer"] for line in out.splitlines()]) == (0, [first, second])
    assert "something to be about" in cli("ask", "--chat", *model_flags(llava))[2]


def test_a_chat_about_a_clip(cli, converted_megrez, monkeypatch):
    Path("a.wav").write_bytes(wav(babble(1)))
    arguments = "ask", "--audio", "a.wav", *model_flags(converted_megrez), "--audio-keep", 0.5
    monkeypatch.setattr("sys.stdin", StringIO("a b\n/new\nb a a"))
    assert cli(*arguments, "--chat")[1] == cli(*arguments, "a b")[1] + cli(*arguments, "b a a")[1]


def test_a_token_that_an_answer_spells_out_is_not_read_as_one(llava, monkeypatch):
    model, processor = leanvlm.load(llava), load_processor(llava)
    monkeypatch.setattr(processor, "decode", lambda *_, **__: "w30 <image> w31")
    chat = Chat(model, Answerer(model.config, processor, 1), [Medium("image", picture(1))])
    assert [len(chat.ask(question).report.visual) for question in QUESTIONS] == [36, 36]
