"""A fault stays with its request or page, answers outlive edits and a full disk, and no output replaces an input."""

import json
import os
import resource
import shutil
import sys
from base64 import b64encode
from contextlib import contextmanager, redirect_stderr
from hashlib import sha256
from io import StringIO
from pathlib import Path

import pytest
from PIL import Image, ImageFile

import leanvlm
from leanvlm.batch import answer_file
from leanvlm.batch.answer_file import opened_answers
from leanvlm.batch.request_file import read_requests
from leanvlm.engine.chat import Answerer
from leanvlm.processors.media import page_files
from leanvlm.storage.files import short_digest
from leanvlm.storage.staging import needing_space
from tests.qwen_toys import page
from tests.toolkit.requesting import batch_command, model_flags, picture, read_lines, requests, write_lines

pytestmark = pytest.mark.usefixtures("here")
SMALL = "--min-pixels", 64, "--max-pixels", 6144, "--dtype", "float32"


NONE = {"method": "none"}


def test_odd_requests_fail_alone(cli, llava):
    good = requests(1)[0]
    os.mkfifo("pipe.png")
    Path("loop.png").symlink_to("loop.png")
    faults = {
        "a" * 300 + ".png": "too long",
        "QUJD" * 5000: "too long",
        "iVBORw0KGg" + "A" * 5000: "given as base64",
        "a\0.png": "null",
        "\ud800.png": "Cannot open the image",
        "0.png/a.png": "Not a directory",
        "loop.png": "symbolic links",
        "pipe.png": "is a pipe",
        ".": "Is a directory",
    }
    bare = good | {"images": [b64encode(Path("0.png").read_bytes()).decode()]}
    deep = json.dumps(good | {"id": 0}).replace("0", "[" * 200 + "]" * 200, 1)
    write_lines([good, bare, *(good | {"images": [name]} for name in faults), deep])
    assert cli(*batch_command(llava))[0] == 1
    first, second, *failed = read_lines()
    assert first["answer"] == second["answer"]
    for record, reason in zip(failed, [*faults.values(), "nested too deep"], strict=True):
        assert (reason in record["error"], len(record["error"]) < 500) == (True, True), record


@contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_folder_without_permission_is_one_fault(here):
    good, faults = requests(1)[0], []
    write_lines([good | {"images": ["closed/0.png"]}, good])
    here.chmod(0o755)
    Path("closed").mkdir(0)
    with without_privileges():
        asked = read_requests(Path("requests.jsonl"))
        files = page_files.find_files([Path("closed/a.png"), Path("closed"), Path("0.png")], faults.append)
    Path("closed").rmdir()
    assert ([one.number for one in asked], [file.name for file in files]) == ([1, 2], ["0.png"])
    assert [str(fault).partition(". ")[0] for fault in faults] == [
        f"Cannot read {name}: Permission denied" for name in ("closed/a.png", "closed")
    ]


@pytest.mark.parametrize("kind", [IndexError, RuntimeError, ValueError])
def test_any_error_of_the_model_belongs_to_its_request(cli, llava, passes, kind):
    def fail(_, width):
        if width > 80:
            raise kind("odd")

    passes.on_pass = fail
    first, second = requests(2)
    write_lines([first, first | {"question": "w50 " * 90}, second])
    assert cli(*batch_command(llava))[0] == 1
    assert [one.get("error") for one in read_lines()] == [None, f"line 2: {kind.__name__}: odd", None]


def test_any_error_belongs_to_its_page(cli, retriever, monkeypatch):
    read, prepare = page_files.as_shown, leanvlm.ChunkedImageModel.prepare_images
    monkeypatch.setattr(page_files, "as_shown", lambda image, name: read(image, name) if image.width != 40 else 1 / 0)
    monkeypatch.setattr(
        leanvlm.ChunkedImageModel,
        "prepare_images",
        lambda self, image, **options: bytearray(2**60) if image.width == 48 else prepare(self, image, **options),
    )
    page(32, 32).save("a.tiff", save_all=True, append_images=[page(width, 32) for width in (40, 48, 56)])
    places = "a.tiff", "absent.png", "b" * 300
    status, out, _ = cli("index", *places, "--model", retriever, "--out", "index", *SMALL, "--json")
    assert (status, [one.page for one in leanvlm.PageIndex.open("index").pages]) == (1, [1, 4])
    reasons = "too long", "no file or folder absent.png", "a.tiff: ZeroDivisionError", "page 3: Memory ran out"
    assert [reason in line for reason, line in zip(reasons, json.loads(out)["skipped"], strict=True)] == [True] * 4


def resumed(*questions):
    """Each request's answer is its question in capitals. Gives the questions that had to be asked."""
    write_lines([one if isinstance(one, dict) else {"image": "0.png", "question": one} for one in questions])
    asked = read_requests(Path("requests.jsonl"))
    with opened_answers(Path("answers.jsonl"), asked, {"model": "m", "settings": NONE}) as answers:
        rest = [one for one in asked if one.number not in answers.answered]
        answers.append({one.number: {"answer": one.question.upper()} for one in rest})
        answers.finish()
    assert [(one["number"], one["id"], one["answer"]) for one in read_lines()] == [
        (one.number, one.id, one.question.upper()) for one in asked
    ]
    return "".join(one.question for one in rest)


def test_an_answer_is_known_by_its_request():
    requests(0)
    assert [resumed(*one) for one in ("abc", "xabc", "cbxa", "caac", "ayc")] == ["abc", "x", "", "", "y"]
    assert [one["answer"] for one in read_lines("answers.jsonl.unused")] == ["B", "X"]
    assert (resumed(*"xybca"), Path("answers.jsonl.unused").exists()) == ("", False)
    renamed = {"id": {"b": 1, "a": 2}, "image": Path(shutil.copy("0.png", "copy.png")).name, "question": "a"}
    assert resumed(renamed, "b") == ""
    picture(9).save("copy.png")
    assert resumed(renamed, "b") == "a"


def test_answers_whose_only_digest_covers_the_id_resume():
    """As ad61d2e wrote them. Without an id of its own, a request had its number."""
    requests(0)
    image = sha256(Path("0.png").read_bytes()).hexdigest()[:32]
    lines = []
    for number, (name, question) in enumerate([(1, "a"), ("mine", "b"), (3, "é"), (4, "d")], 1):
        digest = sha256(json.dumps([name, question, [[image], [], []]]).encode()).hexdigest()[:16]
        made_from = {"request": digest, "model": "m", "pruning": short_digest(NONE)}
        lines.append({"format": 1, "number": number, "id": name, "answer": question.upper(), "made_from": made_from})
    write_lines(lines, "answers.jsonl")
    assert resumed(*"xdéb") == "x"
    assert resumed("a", {"id": "mine", "image": "0.png", "question": "b"}, "é", "d") == ""
    assert [one["made_from"]["request"] for one in read_lines()] == [one["made_from"]["request"] for one in lines]


@pytest.mark.parametrize("writes", range(3))
def test_no_answer_is_lost_between_the_two_files(monkeypatch, writes):
    requests(0)
    assert (resumed(*"abc"), resumed(*"ab")) == ("abc", "")
    allowed = iter([answer_file.write_text] * writes)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(answer_file, "write_text", lambda *given: next(allowed, lambda *_: 1 / 0)(*given))
        resumed(*"ac")
    assert resumed(*"abc") == ""


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes."""
    before, bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = bytecode


@pytest.mark.parametrize("name", ["batch", "eval", "tune", "index", "convert", "show"])
def test_a_full_disk_is_named_and_the_same_command_goes_on(cli, llava, retriever, name):
    write_lines([{"image": one["images"][0], "question": one["question"]} for one in requests(4)])
    arguments, written = {
        "batch": (batch_command(llava), "answers.jsonl"),
        "eval": (("eval", "requests.jsonl", *model_flags(llava), "--timed", 0, "--sample", 1), "leanvlm-work"),
        "tune": (("tune", "requests.jsonl", *model_flags(llava), "--timed", 1, "--method", "none"), "pruning.json"),
        "index": (("index", ".", "--model", retriever, "--out", "index", *SMALL, "--chunks", 3, "--json"), "index"),
        "convert": (("convert", llava, "out"), "out"),
        "show": (("show", "0.png", "w20", *model_flags(llava)), "0-pruning.png"),
    }[name]
    with room_for({"batch": 2000, "index": 700, "tune": 300}.get(name, 1000)), redirect_stderr(StringIO()) as log:
        status = cli(*arguments)[0]
    said = log.getvalue()
    assert status == 2
    assert all(part in said.splitlines()[-1] for part in ("Cannot write", "File too large", "Free some disk")), said
    assert not [*Path().rglob(".*partial*")]
    status, out, _ = cli(*arguments)
    assert (status, Path(written).exists()) == (0, True)
    if name in ("batch", "index"):
        assert json.loads(out)["earlier" if name == "batch" else "unchanged"] >= 2


def test_a_full_disk_in_the_words_of_tokenizers():
    with pytest.raises(OSError, match="Cannot write out: No space left on device"), needing_space("out"):
        raise Exception("No space left on device (os error 28)")
    with pytest.raises(KeyError), needing_space("out"):
        raise KeyError("Permission denied (os error 13)")


def other_names(file):
    file = Path(file)
    Path(f"soft-{file.name}").symlink_to(file)
    Path(f"hard-{file.name}").hardlink_to(file)
    return [file.resolve(), f"new/../{file}", f"soft-{file.name}", f"hard-{file.name}"]


def test_no_output_replaces_an_input(cli):
    write_lines([{"image": one["images"][0], "question": "w20"} for one in requests(2)])
    Path("settings.json").write_text('{"method": "none"}')
    names = {file: other_names(file) for file in ("0.png", "1.png", "requests.jsonl", "settings.json")}
    before = [Path(file).read_bytes() for file in names]
    for arguments, inputs in [
        (["ask", "--batch", "requests.jsonl", "--out"], names),
        (["eval", "requests.jsonl", "--sample", 1, "--plot"], names),
        (["tune", "requests.jsonl", "--out"], names),
        (["show", "0.png", "w20", "--out"], ["0.png"]),
        (["bench", "--image", "0.png", "--journal"], ["0.png", "settings.json"]),
    ]:
        for name in (name for file in inputs for name in names[file]):
            status, _, said = cli(*arguments, name, "--pruning", "settings.json", "--model", "./absent")
            assert (status, "would replace" in said, "delete" in said) == (2, True, False), said
    assert [Path(file).read_bytes() for file in names] == before


def test_forced_converting_deletes_no_input(cli, llava):
    shutil.copytree(llava, "out")
    Path("out/settings.json").write_text('{"method": "none"}')
    shutil.copytree(Path("out").resolve(), "links", copy_function=os.symlink)
    for arguments in (["links"], [llava, "--pruning", "out/settings.json"]):
        status, _, said = cli("convert", *arguments, "out", "--force")
        assert (status, "would replace the input" in said) == (2, True)
    with pytest.raises(ValueError, match="would replace the input"):
        leanvlm.convert(".", "out", subfolder="out", force=True)
    assert Path("out/settings.json").exists()


def test_drawing_spares_linked_pages_and_goes_past_a_changed_one(cli, retriever):
    requests(0)
    Path("link.png").symlink_to("0.png")
    assert cli("index", "link.png", "1.png", "2.png", "--model", retriever, "--out", "index", *SMALL)[0] == 0
    assert "would replace the indexed page" in cli("search", "index", "a", "--draw", "0.png")[2]
    Path(json.loads(cli("search", "index", "a", "--json")[1])["hits"][0]["file"]).write_bytes(b"other")
    status, _, said = cli("search", "index", "a", "--draw")
    assert (status, "has changed" in said, len([*Path("hits").iterdir()])) == (2, True, 2)


def test_too_many_photos_are_refused_undecoded(cli, llava, monkeypatch):
    Image.new("1", (4000, 3000)).save("a.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    photos, config, processor = ["a.png"] * 60, leanvlm.load(llava).config, leanvlm.load_processor(llava)
    write_lines([{"images": photos, "question": "w20"}])
    for arguments in (
        ("ask", *photos, "w20", "--model", llava),
        ("ask", "--chat", *photos, "--model", llava),
        ("mix", "<image:a>" * 60, "--image", "a=a.png", "--model", llava),
        batch_command(llava),
    ):
        status, _, said = cli(*arguments)
        assert (status > 0, "By its images alone" in said, "2160 tokens" in said) == (True, True, True), said
    with pytest.raises(ValueError, match="has 2160 tokens"):
        Answerer(config, processor).read(leanvlm.Sources(photos))


def test_every_command_refuses_to_read_one_page_of_a_tiff(cli, llava):
    picture(0).save("a.tiff", save_all=True, append_images=[picture(1)])
    write_lines([{"image": "a.tiff", "question": "w20"}])
    for arguments in (
        ("ask", "a.tiff", "a.tiff", "w20"),
        ("show", "a.tiff", "w20"),
        ("mix", "<image:a> w20", "--image", "a=a.tiff"),
        ("eval", "requests.jsonl", "--timed", 0),
        batch_command(llava),
    ):
        status, _, said = cli(*arguments, *model_flags(llava))
        assert (status > 0, "The image a.tiff has 2 pages." in said) == (True, True)
