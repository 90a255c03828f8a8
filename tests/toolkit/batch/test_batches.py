"""`ask --batch`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import leanvlm
from leanvlm.batch.answer_file import opened_answers
from leanvlm.batch.request_file import read_requests
from leanvlm.conversions.loading import load_processor
from leanvlm.processors.chat_inputs import chat_inputs
from tests.sounds import babble, wav
from tests.toolkit.requesting import batch_command, model_flags, read_lines, requests, write_lines
from tests.toys import answer_text

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def batch(cli, llava):
    def run(*flags, status=0, out="answers.jsonl"):
        code, printed, said = cli(*batch_command(llava, *flags, out=out))
        assert code == status, said
        return json.loads(printed) if printed else said

    return run


def plain_tokens(model, processor, request):
    inputs = chat_inputs(processor, [([*map(leanvlm.read_image, request["images"])], request["question"])])
    return model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.slow(cases=3)
def test_each_answer_is_that_of_a_plain_call(cli, checkpoint):
    write_lines(asked := requests(5))
    assert cli(*batch_command(checkpoint, "--keep", 0.5))[0] == 0
    model, processor = leanvlm.load(checkpoint, {"keep": 0.5}), load_processor(checkpoint)
    expected = [answer_text(processor, plain_tokens(model, processor, one)) for one in asked]
    assert [(one["id"], one["answer"]) for one in read_lines()] == [
        (f"r{number}", text.strip()) for number, text in enumerate(expected)
    ]


def test_a_row_that_ends_early_has_no_padding_in_its_answer(batch, llava):
    write_lines(asked := requests(5))
    model, processor = leanvlm.load(llava, {"method": "auto"}), load_processor(llava)
    model.generation_config.update(eos_token_id=[plain_tokens(model, processor, asked[0])[1]], pad_token_id=20)
    model.generation_config.save_pretrained(shutil.copytree(llava, "ending"))
    batch("--model", "ending")
    expected = [plain_tokens(model, processor, one) for one in asked]
    assert len({*map(len, expected)}) > 1
    ends = model.generation_config.eos_token_id
    assert [(one["answer"], one["new_tokens"]) for one in read_lines()] == [
        (answer_text(processor, [one for one in tokens if one not in ends]), len(tokens)) for tokens in expected
    ]


def test_each_request_hears_its_own_clip(cli, converted_megrez):
    for seed in range(2):
        Path(f"{seed}.wav").write_bytes(wav(babble(1 + seed / 2, seed)))
    write_lines([{"audio": "0.wav"}, {"audio": "absent.wav"}, {"audio": ["1.wav"], "question": "a b"}])
    assert cli(*batch_command(converted_megrez))[0] == 1
    first, absent, last = read_lines()
    for record, words in ((first, ["0.wav"]), (last, ["1.wav", "a b"])):
        alone = json.loads(cli("ask", "--audio", *words, *model_flags(converted_megrez), "--json")[1])
        assert (record["answer"], record["audio_tokens"]) == (alone["answer"], alone["audio_tokens"])
    assert "no audio clip file absent.wav" in absent["error"]


def test_a_finished_request_makes_room_for_the_next(batch, passes):
    write_lines([one | {"max_new_tokens": 3 if number else 30} for number, one in enumerate(requests(5))])
    batch("--batch-size", 2)
    assert passes.steps == [1] + [2] * 8 + [1] * 20


BAD = [
    ("{", "not valid JSON"),
    ("[1]", "not an object"),
    ({"image": "absent.png", "question": "w20"}, "no image file absent.png"),
    ({"image": "requests.jsonl", "question": "w20"}, "is not an image"),
    ({"image": "a\0b", "question": "w20"}, "null"),
    ({"image": 7, "question": "w20"}, "'image' must be a file's name"),
    ({"img": "0.png", "question": "w20"}, "names no image"),
    ({"image": "0.png", "Question": "w20"}, "Did you mean 'question'"),
    ({"image": "0.png"}, "'question' is missing"),
    ({"image": "0.png", "question": " "}, "question is empty"),
    ({"image": "0.png", "question": "w20 <image>"}, "contains <image>"),
    ({"image": "0.png", "question": "w20 \ud800"}, "Character 5 of the question"),
    ({"image": "0.png", "question": "w20 " * 2030}, "The prompt has 2068 tokens"),
    ({"images": ["0.png"] * 65, "question": "w20"}, "--max-images"),
    ({"image": "http://127.0.0.1/a.png", "question": "w20"}, "--allow-urls"),
    ({"audio": "0.png"}, "takes no audio"),
    ({"video": "0.png", "question": "w20"}, "takes no video"),
]


def test_a_bad_request_is_recorded_and_stops_nothing(batch):
    write_lines(good := requests(4))
    batch(out="clean.jsonl")
    write_lines([*good[:2], *(line for line, _ in BAD), *good[2:]])
    assert batch(status=1) == {"out": "answers.jsonl", "requests": 21, "answered": 4, "earlier": 0, "failed": 17}
    records = read_lines()
    assert [one["number"] for one in records] == [*range(1, 22)]
    assert [one["answer"] for one in records if "answer" in one] == [one["answer"] for one in read_lines("clean.jsonl")]
    for line, (record, (_, reason)) in enumerate(zip(records[2:], BAD, strict=False), 3):
        assert record["error"].startswith(f"line {line}: ")
        assert reason in record["error"]


def test_mended_and_added_requests_are_answered_and_no_others(batch, passes):
    asked = requests(5)
    write_lines(asked)
    batch(out="clean.jsonl")
    write_lines([asked[0], "{", *asked[2:4]])
    batch(status=1)
    write_lines(asked)
    passes.clear()
    assert (batch()["earlier"], passes.prefills) == (3, 2)
    assert read_lines() == read_lines("clean.jsonl")


def test_a_finished_batch_loads_no_model_and_its_file_stays_as_it_is(batch, monkeypatch):
    write_lines(requests(2))
    batch()
    before = Path("answers.jsonl").read_bytes()
    Path("answers.jsonl").chmod(0o600)
    monkeypatch.setattr("leanvlm.runtime.loader.load", None)
    assert (batch()["earlier"], Path("answers.jsonl").read_bytes()) == (2, before)
    assert Path("answers.jsonl").stat().st_mode & 0o777 == 0o600


def test_a_file_that_is_torn_at_any_byte_resumes():
    write_lines([one | {"id": "größe 図"} for one in requests(3)])
    asked, path = read_requests(Path("requests.jsonl")), Path("answers.jsonl")
    outcomes = {3: {"answer": 'é "}\n'}, 1: {"error": "no"}, 2: {"answer": "図"}}
    with opened_answers(path, asked, {"settings": {"method": "none"}}) as answers:
        answers.append(outcomes)
        written = path.read_bytes()
        answers.finish()
    finished = path.read_bytes()
    assert [(one["number"], one.get("answer")) for one in read_lines()] == [(1, None), (2, "図"), (3, 'é "}\n')]
    for length in range(len(written) + 1):
        path.write_bytes(
            written[:length] + b"\0" * 9 * (length % 5 == 4 and written[length - 1 : length + 1].count(b"\n") == 0)
        )
        with opened_answers(path, asked, {"settings": {"method": "none"}}) as answers:
            whole = written[: length + 1].count(b"\n")
            assert answers.answered == {*[*outcomes][:whole]} - {1}
            answers.append({number: one for number, one in outcomes.items() if number not in answers.answered})
            answers.finish()
        assert path.read_bytes() == finished


def test_an_interrupted_batch_goes_on_from_there(batch, passes):
    write_lines(requests(7))
    batch(out="clean.jsonl")

    def interrupt(*_):
        if len(read_lines()) == 4:
            passes.on_pass = max
            raise KeyboardInterrupt

    passes.on_pass = interrupt
    batch("--batch-size", 2, status=130)
    Path("answers.jsonl").write_bytes(Path("answers.jsonl").read_bytes()[:-20])
    result = batch()
    assert (result["earlier"], result["answered"], read_lines()) == (3, 4, read_lines("clean.jsonl"))


def test_answers_of_another_run_are_never_mixed_in(batch, llava):
    write_lines(asked := requests(3))
    batch()
    before = Path("answers.jsonl").read_bytes()
    assert (
        batch("--model", shutil.copytree(llava, "copy", copy_function=shutil.copy), "--batch-size", 1)["earlier"] == 3
    )
    trained = leanvlm.load(llava)
    trained.lm_head.weight[3, 3] += 0.01
    trained.save_pretrained("trained")
    shutil.copy("trained/model.safetensors", shutil.copytree(llava, "other"))
    Path("copy/chat_template.jinja").write_text(Path("copy/chat_template.jinja").read_text() + " w12")
    for flags, name in [
        (["--model", "other"], "model"),
        (["--model", "copy"], "model"),
        (["--keep", 0.5], "pruning"),
        (["--dtype", "bfloat16"], "dtype"),
        (["--max-new-tokens", 5], "max_new_tokens"),
    ]:
        assert f"other settings: {name}." in batch(*flags, status=2)
    write_lines([one | {"question": "w50"} for one in asked])
    assert "answers none of these requests" in batch(status=2)
    assert Path("answers.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("my notes", "not an answer that leanvlm wrote"),
        ('{"image": "0.png", "question": "w20"}\n', "not an answer that leanvlm wrote"),
        ('{"format": 1, "number": \n{"format": 1, "number": \n', "line 1: this is not an answer"),
        ('{"format": 3}\n', "Upgrade leanvlm"),
    ],
)
def test_a_file_that_holds_something_else_is_left_alone(batch, content, reason):
    write_lines(requests(1))
    Path("answers.jsonl").write_text(content)
    assert reason in batch(status=2)
    assert Path("answers.jsonl").read_text() == content


def test_mistakes_exit_2_with_one_line(cli, llava):
    write_lines(requests(1))
    write_lines([""], "empty.jsonl")
    write_lines(["[", "{]"], "array.json")
    with opened_answers(Path("taken.jsonl"), [], {"settings": {"method": "none"}}):
        for arguments, reason in [
            (["--batch", "requests.jsonl"], "Add --out"),
            (["0.png", "w20", "--batch-size", 2], "is for --batch"),
            (["0.png", "--batch", "requests.jsonl", "--out", "a.jsonl"], "come from the file"),
            (["--batch", "absent.jsonl", "--out", "a.jsonl"], "Cannot read absent.jsonl"),
            (["--batch", "empty.jsonl", "--out", "a.jsonl"], "has no requests"),
            (["--batch", "array.json", "--out", "a.jsonl"], "array.json, line 2: not valid JSON"),
            (["--batch", "requests.jsonl", "--out", "."], "not a plain file"),
            (["--batch", "requests.jsonl", "--out", "taken.jsonl"], "Another process is writing taken.jsonl"),
            (["--batch", "requests.jsonl", "--chat"], "not allowed with"),
        ]:
            status, out, err = cli("ask", *arguments, "--model", llava)
            assert (status, out, err.count("\n"), reason in err) == (2, "", 1, True), err


def on_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("run_out", [on_gpu, lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_halves_the_batch(batch, passes, run_out):
    write_lines([one | {"max_new_tokens": 9} for one in requests(8)])
    batch(out="clean.jsonl")
    passes.clear()
    passes.on_pass = lambda rows, _: rows > 3 and run_out()
    batch()
    assert (passes.steps[:4], max(passes.steps[4:]), read_lines()) == ([1, 2, 3, 4], 2, read_lines("clean.jsonl"))


def test_a_request_that_does_not_fit_alone_is_recorded(batch, passes):
    first, second = requests(2)
    write_lines([first, second | {"question": "w20 " * 90}])
    passes.on_pass = lambda _, width: width > 80 and on_gpu()
    batch(status=1)
    assert ["Memory ran out" in one.get("error", "") for one in read_lines()] == [False, True]


def test_a_fault_of_the_device_is_not_blamed_on_the_requests(batch, passes):
    def fail(*_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    write_lines(requests(2))
    passes.on_pass = fail
    with pytest.raises(RuntimeError, match="launch failure"):
        batch()
    assert read_lines() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(cli, batch, llava, encoding):
    clean = [{"id": "é", "image": f"{seed}.png", "question": f"w2{seed} café"} for seed in range(len(requests(3)))]
    write_lines(clean)
    Path("my lists/my scans").mkdir(parents=True)
    names = ["my scans/reçu 0.png", "my scans\\reçu 1.png", "../2.png"]
    shutil.copy("0.png", "my lists/my scans/reçu 0.png")
    shutil.copy("1.png", "my lists/my scans/reçu 1.png")
    lines = [json.dumps(one | {"image": name}, ensure_ascii=False) for one, name in zip(clean, names, strict=True)]
    Path("my lists/à faire.jsonl").write_bytes(
        f"\r\n{lines[0]} \r\n\r\n\ufeff{lines[1]}\r\n  \r\n{lines[2]}".encode(encoding)
    )
    batch(out="clean.jsonl")
    batch("--batch", "my lists/à faire.jsonl", out="new folder/réponses.jsonl")
    assert read_lines("new folder/réponses.jsonl") == read_lines("clean.jsonl")
    reports = [
        json.loads(cli("eval", name, *model_flags(llava), "--timed", 0, "--json")[1])["replies"]
        for name in ("requests.jsonl", "my lists/à faire.jsonl")
    ]
    assert [one["replies"] for one in reports[0]] == [one["replies"] for one in reports[1]]
