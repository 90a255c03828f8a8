import base64
import io
import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import leanvlm
from leanvlm import Engine
from tests.sounds import babble, wav
from tests.toolkit.requesting import asking, picture
from tests.toy_families import TOYS, only_on
from tests.toys import Idefics3Toy, answer_text, tokenizer

ROLES = (
    "{% for message in messages %}{{ {'system': 'w12', 'user': 'w10', 'assistant': 'w13'}[message['role']] }} "
    "{% for part in message['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}"
    "{% endfor %}w11"
)


def words(text):
    return {"type": "text", "text": text}


def plain_answer(model, processor, messages, **options):
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return answer_text(processor, model.generate(**inputs, max_new_tokens=4, **options)[0, -4:])


@pytest.fixture
def engine(llava):
    processor = leanvlm.load_processor(llava, chat_template=ROLES)
    return Engine(llava, processor=processor, dtype=torch.float32, max_new_tokens=4)


@pytest.mark.every_family
def test_unpruned_it_gives_the_stock_answer_and_a_batch_gives_what_each_gets_alone(toy, checkpoint):
    engine = Engine(checkpoint, {"method": "none"}, dtype="float32", max_new_tokens=4)
    assert engine.answer(asking(0)).text == plain_answer(toy.stock(), engine.processor, asking(0)).strip()
    conversations = [asking(1, "w30"), [{"role": "user", "content": [words("w40 w41")]}], asking(0), asking(1)]
    alone = [plain_answer(engine.model, engine.processor, one, pruning=leanvlm.VisionZip()) for one in conversations]
    replies = engine.answer_batch(conversations, 3, pruning={"method": "visionzip"})
    assert [reply.text for reply in replies] == [text.strip() for text in alone]
    assert [reply.report.keep < 0.4 for reply in replies] == [True, False, True, True]


@only_on("idefics3")
def test_the_default_is_a_converted_models_own_or_else_auto(checkpoint, tmp_path):
    converted = leanvlm.convert(checkpoint, tmp_path / "out", {"method": "fastv"})
    loaded = leanvlm.load(checkpoint, {"method": "dart"})
    assert [Engine(one).pruning.method for one in (checkpoint, converted, loaded)] == ["auto", "fastv", "dart"]


def test_both_spellings_of_a_conversation(engine, tmp_path):
    picture(1).save(tmp_path / "a.png")
    picture(2).save(stream := io.BytesIO(), "PNG")
    address = f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
    theirs = [
        {"role": "system", "content": [words("w50")]},
        {"role": "user", "content": [words("w20"), {"type": "image", "path": str(tmp_path / "a.png")}, words("w21")]},
        {"role": "assistant", "content": [words("w30")]},
        {"role": "user", "content": [{"type": "image", "image": picture(2)}, words("w40")]},
    ]
    openai = [
        {"role": "developer", "content": "w50"},
        theirs[1],
        {"role": "assistant", "content": "w30"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}, words("w40")]},
    ]
    expected = engine.processor.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)
    for messages in (theirs, openai):
        assert engine.inputs([engine.dialogue(messages)])["input_ids"].tolist() == expected
        assert engine.answer(messages).text == plain_answer(engine.model, engine.processor, theirs)


def test_a_system_prompt_that_the_template_drops_is_refused(llava):
    processor = leanvlm.load_processor(llava, chat_template=ROLES.replace("in messages", "in messages[-1:]"))
    with pytest.raises(ValueError, match="drops the system prompt"):
        Engine(llava, processor=processor, lazy=True).answer([{"role": "system", "content": "w50"}, *asking(0)])


def test_audio_as_openai_spells_it(converted_megrez, monkeypatch):
    engine, clip = Engine(converted_megrez, dtype="float32", max_new_tokens=4), wav(babble(1))
    expected = engine.model.chat([{"role": "user", "content": {"audio": clip, "text": "a b"}}], max_new_tokens=4)
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(clip).decode(), "format": "wav"}}
    for _ in ("encoded", "cached"):
        assert engine.answer([{"role": "user", "content": [part, words("a b")]}]).text == expected.strip()
        monkeypatch.setattr(engine.model.model, "get_audio_features", None)


def test_finish_reason(engine):
    whole = engine.answer(asking(0))
    assert (whole.finish_reason, whole.new_tokens) == ("length", 4)
    engine.model.generation_config.eos_token_id = whole.token_ids[1]
    short, other = engine.answer_batch([asking(0), asking(1, "w33")])
    assert (short.finish_reason, short.token_ids) == ("stop", whole.token_ids[:2])
    assert other.token_ids == engine.answer(asking(1, "w33")).token_ids


def test_a_stream_gives_the_answer_in_pieces_and_returns_the_reply(engine):
    stream, pieces = engine.stream(asking(0), max_new_tokens=6), []
    with pytest.raises(StopIteration) as end:
        while True:
            pieces.append(next(stream))
    assert "".join(pieces) == end.value.value.text == engine.answer(asking(0), max_new_tokens=6).text
    assert len(pieces) > 1


def test_closing_a_stream_stops_the_model_and_its_errors_reach_the_reader(engine):
    steps, threads = [], {*threading.enumerate()}
    stream = engine.stream(asking(0), max_new_tokens=1500, logits_processor=[lambda _, row: steps.append(1) or row])
    next(stream)
    stream.close()
    assert (len(steps) < 1500, {*threading.enumerate()} - threads) == (True, set())
    with pytest.raises(ValueError, match="max_new_tokens"):
        list(engine.stream(asking(0), max_new_tokens=-1))


def test_a_later_question_reuses_the_images_features(monkeypatch):
    toy = Idefics3Toy()
    engine = Engine(toy.lean({"method": "auto"}), processor=toy.processor(tokenizer()), max_new_tokens=4)
    expected = plain_answer(engine.model, engine.processor, asking(1, "w44"))
    engine.answer(asking(1))
    monkeypatch.setattr(engine.model.model, "encode_batch", None)
    assert engine.answer(asking(1, "w44")).text == expected.strip()


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ("w20", "list of one or more messages"),
        ([], "list of one or more messages"),
        ([asking(0)], "use answer_batch"),
        ([{"role": "user"}], "role and content"),
        ([{"role": "robot", "content": "w20"}], "Unknown role 'robot'"),
        ([{"role": "user", "content": " "}], "nothing to answer"),
        ([*asking(0), {"role": "assistant", "content": "w20"}], "nothing to answer"),
        ([{"role": "user", "content": None}], "a string, or a list of typed parts"),
        ([{"role": "user", "content": ["w20"]}], "is a dict"),
        ([{"role": "user", "content": [{"type": "file"}]}], "Unknown type of content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "has no content"),
        ([{"role": "user", "content": [{"type": "image", "url": "http://127.0.0.1:9/a.png"}]}], "allow_urls"),
        ([{"role": "user", "content": [{"type": "audio", "audio": "a.wav"}]}], "takes no audio"),
        ([{"role": "system", "content": "w20 <image>"}, *asking(0)], "contains <image>"),
    ],
)
def test_a_bad_conversation_is_refused_before_the_weights_are_read(llava, messages, reason, monkeypatch):
    monkeypatch.setattr("leanvlm.runtime.loader.load", None)
    with pytest.raises(ValueError, match=reason):
        Engine(llava, lazy=True).answer(messages)


def test_keywords_reach_from_pretrained_or_are_refused(llava):
    model = Engine(llava, dtype=torch.bfloat16, attn_implementation="eager", device_map="cpu").model
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    for source, options, reason in (
        (llava, {"dtype": "float8"}, "Unknown dtype"),
        (llava, {"device": "cpu", "device_map": "auto"}, "Give one of them"),
        (Idefics3Toy().stock(), {}, "Use leanvlm.load"),
        (model, {"dtype": "float32"}, "loaded already"),
    ):
        with pytest.raises(ValueError, match=reason):
            Engine(source, **options)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_cudnn_attention_is_off_while_decoding_and_as_before_afterwards(was_enabled):
    toy, seen = TOYS["llava"](), []
    engine = leanvlm.Engine(toy.lean(), processor=toy.processor(tokenizer()), max_new_tokens=2)

    def note(_, scores):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return scores

    with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.CUDNN_ATTENTION] * was_enabled]):
        engine.answer([{"role": "user", "content": "w20"}], logits_processor=[note])
        assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ([False, False], was_enabled)
