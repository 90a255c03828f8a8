"""Limits on input, and special tokens that a person types, in every command."""

import json
from pathlib import Path

import pytest
from PIL import Image
from tokenizers import AddedToken, normalizers

from leanvlm.conversions.loading import load_processor
from leanvlm.engine import preprocessing
from leanvlm.processors.chat_inputs import chat_inputs, check_question
from leanvlm.processors.chat_message import media_in
from leanvlm.processors.media.input_limits import Limits
from tests.sounds import babble, wav
from tests.toolkit.requesting import model_flags, picture, write_lines
from tests.toys import LlavaToy, tokenizer

pytestmark = pytest.mark.usefixtures("here")


def asking(name, question="w20"):
    """A command that puts `question` about two images of 250,000 and 600 pixels, or about the first."""
    picture(0).save("0.png")
    picture(1).resize((500, 500)).save("1.png")
    write_lines([{"image": f"{seed}.png", "question": "?", "prompt": question} for seed in (1, 0)])
    return {
        "ask": ["ask", "1.png", question],
        "show": ["show", "1.png", question],
        "batch": ["ask", "--batch", "requests.jsonl", "--out", "answers.jsonl"],
        "eval": ["eval", "requests.jsonl", "--timed", 0],
        "tune": ["tune", "requests.jsonl", "--timed", 1, "--method", "none"],
    }[name]


@pytest.mark.parametrize("name", ["ask", "show", "batch", "eval", "tune"])
def test_each_command_refuses_and_can_be_allowed_more(cli, llava, monkeypatch, name):
    def run(question, *flags):
        Path("answers.jsonl").unlink(missing_ok=True)
        status, _, said = cli(*asking(name, question), *model_flags(llava), *flags)
        assert status in (0, 1 if name == "batch" else 2)
        return said if status else "fine"

    assert "contains <end_of_utterance>, one of the model's special tokens" in run("w20<end_of_utterance>")
    assert "The text has 400000 characters" in run("w20 " * 100_000)
    assert "has 39 tokens, and the limit is 38" in run("w20", "--max-prompt-tokens", 38)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    assert "--max-image-pixels" in run("w20")
    assert run("w20", "--max-prompt-tokens", 39, "--max-image-pixels", 250_000) == "fine"
    assert Image.MAX_IMAGE_PIXELS == 100_000


def test_the_number_of_images_and_the_models_own_length_can_be_passed(cli, llava):
    picture(0).save("0.png")
    arguments = "ask", *["0.png"] * 65, "w20", *model_flags(llava), "--max-new-tokens", 1, "--json"
    assert "has 65 images, clips and videos, and the limit is 64" in cli(*arguments)[2]
    assert "the model reads 2048" in cli(*arguments, "--max-images", 65)[2]
    assert json.loads(cli(*arguments, "--max-images", 65, "--max-prompt-tokens", 2400)[1])["visual_tokens"] == 65 * 36


def test_far_too_many_images_are_refused_before_all_are_processed(cli, llava, monkeypatch):
    picture(0).save("0.png")
    counts, real = [], preprocessing.dialogue_inputs

    def counting(processor, dialogues, *rest, **options):
        counts.append(len(media_in(dialogues[0])))
        return real(processor, dialogues, *rest, **options)

    monkeypatch.setattr(preprocessing, "dialogue_inputs", counting)
    monkeypatch.setattr("leanvlm.runtime.loader.load", None)
    said = cli("ask", *["0.png"] * 64, "w20", "--model", llava, "--max-prompt-tokens", 400)[2]
    assert ("first 16 images alone, the prompt has 579 tokens" in said, counts) == (True, [2, 11, 16])


def test_a_bad_image_is_refused_before_the_model_is_looked_for(cli):
    assert "no image file absent.png" in cli("ask", "absent.png", "w20", "--model", "./absent")[2]


def test_the_length_of_a_clip(cli, converted_megrez):
    Path("a.wav").write_bytes(wav(babble(2)))
    arguments = "ask", "--audio", "a.wav", *model_flags(converted_megrez), "--max-audio-seconds"
    status, _, said = cli(*arguments, 1)
    assert (status, "a.wav is longer than 1 seconds" in said, cli(*arguments, 2)[0]) == (2, True, 0)


def test_index_and_search(cli, retriever, monkeypatch):
    picture(1).save("a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    index = "index", "a.png", "--model", retriever, "--out", "index", "--min-pixels", 64
    for arguments, refused in ((index, 1), (("search", "index", "a", "--draw"), 2)):
        status, _, said = cli(*arguments)
        assert (status, "--max-image-pixels" in said) == (refused, True)
        assert cli(*arguments, "--max-image-pixels", 8100)[0] == 0
    for query, reason in [("a b a b", "The query has"), ("a " * 99, "198 characters"), ("\udce9", "not valid text")]:
        status, _, said = cli("search", "index", query, "--max-prompt-tokens", 3)
        assert (status, reason in said) == (2, True)


@pytest.mark.parametrize("value", [0, -1, "8", None, float("nan")])
def test_a_limit_is_a_positive_number(value):
    with pytest.raises(ValueError, match="images must be a number above 0"):
        Limits(images=value)


def test_every_special_token_of_every_family_is_refused_by_name(checkpoint):
    processor = load_processor(checkpoint)
    for token in (processor.image_token, *processor.tokenizer.all_special_tokens):
        with pytest.raises(ValueError, match="The question contains") as refusal:
            chat_inputs(processor, [([picture(0)], f"w20{token}w21")])
        assert token in str(refusal.value)
    check_question(processor, "Is 2 < 3 > 1 in <b>HTML</b>, [sic], an image?\n\nw20")


def test_an_accent_gives_the_same_tokens_however_it_is_stored():
    words = tokenizer()
    words.add_tokens(["café"])
    ids = chat_inputs(LlavaToy().processor(words), [([picture(0)], "cafe\u0301")])["input_ids"]
    assert ids[0, -2] == words.convert_tokens_to_ids("café")


def test_tokens_that_are_not_marked_special_or_that_normalising_makes():
    words = tokenizer()
    words.backend_tokenizer.normalizer = normalizers.Lowercase()
    words.add_tokens([AddedToken("<tool_call>", normalized=True), "covid", "   "])
    processor = LlavaToy().processor(words)
    check_question(processor, "covid    w20")
    for typed in ("<tool_call>", "<TOOL_CALL>"):
        with pytest.raises(ValueError, match="contains <tool_call>"):
            check_question(processor, f"w20 {typed}")
