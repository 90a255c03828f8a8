"""`ask` about folders, patterns and documents, and its tables."""

import json
import shlex
import shutil
from io import StringIO
from pathlib import Path

import jsonschema
import pypdfium2
import pytest

import leanvlm
from leanvlm.batch.request import Request
from leanvlm.batch.table import Row, Table
from leanvlm.engine.engine import Engine
from leanvlm.engine.options import RequestOptions
from leanvlm.processors.chat_message import Message
from tests.test_manual import blocks
from tests.toolkit.requesting import asking, model_flags, picture, read_csv, read_lines, save_pdf, write_lines

pytestmark = pytest.mark.usefixtures("here")
ROOT = Path(__file__).parents[3]
SCHEMA = ROOT / "examples" / "receipt.schema.json"


@pytest.fixture(autouse=True)
def _scans(here):
    Path("scans/more").mkdir(parents=True)
    picture(0).save("scans/a.png")
    picture(1).save("scans/more/b.tiff", save_all=True, append_images=[picture(2)])
    Path("scans/notes.txt").write_text("not a page")


@pytest.fixture
def ask(cli, llava):
    def run(*arguments, status=0):
        code, out, err = cli("ask", *model_flags(llava), *arguments)
        assert code == status, err
        return err if status == 2 else out

    return run


@pytest.fixture(scope="module")
def alone(llava):
    """The answer to one question about the images of some seeds, from an engine that keeps nothing."""
    engine = leanvlm.Engine(llava, dtype="float32", cache_bytes=0, max_new_tokens=4)

    def answer(*images, question="w20", **options):
        parts = [{"type": "image", "image": picture(one) if isinstance(one, int) else one} for one in images]
        content = [*parts, {"type": "text", "text": question}]
        return engine.answer([{"role": "user", "content": content}], **options).text

    return answer


@pytest.fixture
def options(monkeypatch):
    """Those of each request that reaches the engine."""
    seen, real = [], Engine.add_request
    monkeypatch.setattr(Engine, "add_request", lambda *given: seen.append(given[2].options) or real(*given))
    return seen


def cells(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_row_for_each_page(ask, alone):
    expected = [("scans/a.png", 1, alone(0)), ("scans/more/b.tiff", 1, alone(1)), ("scans/more/b.tiff", 2, alone(2))]
    assert len({answer for *_, answer in expected}) == 3
    ask("scans", "w20", "--out", "a.jsonl")
    assert cells(read_lines("a.jsonl"), "file", "page", "answer") == expected
    assert [*map(json.loads, ask("scans/**/*", "w20", "--json").splitlines())] == read_lines("a.jsonl")
    ask("scans/a.png", "scans/more", "w20", "--out", "a.csv", "--delimiter", ";")
    assert Path("a.csv").read_bytes().startswith(b'\xef\xbb\xbf"file";"page";"answer";"finish_reason";')
    assert cells(read_csv("a.csv", delimiter=";"), "answer", "new_tokens") == [(one[2], "4") for one in expected]
    assert ask("scans/more/b.tiff", "w20").splitlines() == [
        *("==> scans/more/b.tiff, page 1 <==", alone(1), "==> scans/more/b.tiff, page 2 <==", alone(2))
    ]
    assert ask("scans/more/b.tiff", "w20", "--pages", "2-") == f"{alone(2)}\n"


def test_several_images_or_pages_in_one_question(ask, alone):
    picture(2).save("c.png")
    assert ask("scans/a.png", "c.png", "w20") == f"{alone(0, 2)}\n"
    assert ask("scans/more", "w20", "--per", "file") == f"{alone(1, 2)}\n"
    assert ask("scans/a.png", "c.png", "w20", "--per", "page").splitlines()[1::2] == [alone(0), alone(2)]


def test_a_pdf_brings_its_text_as_the_draft(cli, llava, alone, options):
    save_pdf("a.pdf", ["w30 w31", "w40", "w50 w51"])
    images = [page.render(150 / 72).to_pil() for page in pypdfium2.PdfDocument("a.pdf")]
    expected = [alone(images[page], max_new_tokens=64) for page in (0, 2)]
    options.clear()
    flags = "--model", llava, "--dtype", "float32", "--device", "cpu", "--json"
    out = cli("ask", "a.pdf", "w20", "--pages", "1,3-9", "--max-new-tokens", 64, *flags)[1]
    assert cells(map(json.loads, out.splitlines()), "page", "answer") == [*zip((1, 3), expected, strict=True)]
    assert [one.draft for one in options] == ["w30 w31", "w50 w51"]
    options.clear()
    cli("ask", "a.pdf", "scans/a.png", "w20", "--pages", "1-2", "--stop", "w", *flags)
    assert [one.max_new_tokens for one in options] == [4096, 4096, None]


def test_several_questions_encode_each_page_once(ask, alone, monkeypatch):
    expected = [(alone(seed), alone(seed, question="w30 w31")) for seed in range(3)]
    stored, real = [], leanvlm.LeanLlavaModel.encode_batch
    monkeypatch.setattr(leanvlm.LeanLlavaModel, "encode_batch", lambda *given: stored.append(1) or real(*given))
    flags = "--question", "w20", "--question", "w30 w31", "--batch-size", 3
    ask("scans", *flags, "--out", "a.csv")
    assert (cells(read_csv("a.csv"), "w20", "w30 w31"), len(stored)) == (expected, 3)
    rows = map(json.loads, ask("scans", *flags, "--json").splitlines())
    assert [tuple(one["answer"] for one in row["answers"]) for row in rows] == expected
    stored.clear()
    write_lines({"image": "scans/a.png", "question": f"w2{number}"} for number in range(5))
    ask("--batch", "requests.jsonl", "--out", "answers.jsonl", "--batch-size", 2)
    assert len(stored) == 1


def test_a_schemas_properties_are_the_columns(cli, speller):
    schema = json.loads(SCHEMA.read_text())
    for field in schema["properties"].values():
        field |= {"pattern": "^[a-z]+$", "maxLength": 2}
    command = "ask", "scans/a.png", "a", "--schema", json.dumps(schema), *model_flags(speller), "--out", "a.csv"
    status, _, err = cli(*command)
    assert (status, "1 of 1 answers were cut" in err, "unfinished" in read_csv("a.csv")[0]["error"]) == (1, True, True)
    assert cli(*command, "--max-new-tokens", 60)[0] == 0
    (row,) = read_csv("a.csv")
    assert [*row][:6] == ["file", "page", "company", "date", "total", "finish_reason"]
    expected = leanvlm.Engine(speller, dtype="float32").answer(asking(0, "a"), schema=schema).text
    assert {name: row[name] for name in schema["properties"]} == json.loads(expected)
    jsonschema.validate(json.loads(expected), schema)


def csv_of(answers, schema=None, questions=(), name="a.png"):
    options = RequestOptions(schema=schema)
    asked = [
        Request(number, "", None, [Message("user", [text])], options=options)
        for number, text in enumerate(questions or ["?"])
    ]
    outcomes = {number: {"answer": text, "finish_reason": "stop"} for number, text in enumerate(answers)}
    Path("a.csv").write_bytes(Table([Row({"file": name}, asked)], questions).csv(outcomes, ","))
    return read_csv("a.csv")[0]


def test_a_formula_stays_text_and_all_else_is_unchanged():
    for text in ("=1+1", "+60 12", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "-1e3*A1"):
        row = csv_of([text, "x"], questions=[text, "y"], name=text)
        assert (row["file"], row[f"'{text}"]) == (f"'{text}", f"'{text}")
    for text in ("-5.20", "-1,234.50", 'é "図",\n;b', "<otsl><fcel>318<fcel>12.65<nl></otsl>", "a=b"):
        assert csv_of([text])["answer"] == text


def test_values_keep_their_spelling_and_their_own_columns():
    schema = {"type": "object", "properties": {name: {} for name in ("total", "file", "error", "items", "absent")}}
    row = csv_of(['{"total": 30.90, "file": true, "error": null, "items": [{"é": 1.5}], "=x": -1}'], schema)
    assert [*row.items()][:7] == [
        *{"file": "a.png", "total": "30.90", "answer.file": "true", "answer.error": ""}.items(),
        *{"items": '[{"é": 1.5}]', "absent": "", "'=x": "-1"}.items(),
    ]


def test_a_run_resumes_and_a_bad_file_costs_only_its_row(ask, alone, monkeypatch):
    Path("scans/cut.pdf").write_bytes(b"%PDF-1.4 cut")
    command, real, calls = ("scans", "w20", "--out", "scans/a.csv", "--json"), Engine.add_request, iter([1])

    def once(*given):
        if not next(calls, None):
            raise KeyboardInterrupt
        return real(*given)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "add_request", once)
        ask(*command, "--batch-size", 1, status=130)
    assert sum("Not answered yet" in row["error"] for row in read_csv("scans/a.csv")) == 2
    result = json.loads(ask(*command, status=1))
    assert [result[name] for name in ("earlier", "answered", "failed")] == [1, 2, 1]
    rows = read_csv("scans/a.csv")
    assert ([row["answer"] for row in rows], "damaged" in rows[1]["error"]) == ([alone(0), "", alone(1), alone(2)], 1)
    for name in ("cut.pdf", "notes.txt"):
        Path("scans", name).unlink()
    picture(3).save("scans/0.png")
    result = json.loads(ask(*sorted(Path("scans").glob("[!.]*")), *command[1:]))  # as a shell expands scans/*
    assert (result["earlier"], result["answered"], len(read_csv("scans/a.csv"))) == (3, 1, 4)


def test_no_file_but_our_own_table_is_replaced(ask):
    Path("mine.csv").write_text("a,b")
    Path("link.csv").symlink_to("scans/a.png")
    assert "leanvlm did not write it" in ask("scans", "w20", "--out", "mine.csv", status=2)
    assert "would replace the input" in ask("scans", "w20", "--out", "link.csv", status=2)
    ask("scans", "w20", "--out", "a.csv")
    written = Path("a.csv").read_bytes()
    assert "other settings: pruning" in ask("scans", "w20", "--out", "a.csv", "--keep", 0.5, status=2)
    assert "answers none of these" in ask("scans", "w20", "--out", "a.csv", "--system", "w30", status=2)
    Path("a.csv").write_bytes(written + b"my note")
    assert "was changed" in ask("scans", "w20", "--out", "a.csv", status=2)
    assert (Path("mine.csv").read_text(), Path("a.csv").read_bytes()) == ("a,b", written + b"my note")
    shutil.move("a.csv", "edited.csv")
    assert "3 answered earlier" in ask("scans", "w20", "--out", "a.csv")
    assert Path("a.csv").read_bytes() == written
    Path(".a.csv.checksums").write_text('{"format": 2}')
    assert "Upgrade leanvlm" in ask("scans", "w20", "--out", "a.csv", status=2)


@pytest.mark.slow
def test_the_manuals_first_commands(ask):
    save_pdf("report.pdf", ["w30", "w31"])
    block = blocks("commands.md", "sh", "Folders and documents")[0]
    assert all(ask(*shlex.split(line)[2:]) for line in block.splitlines())
    assert len(read_csv("dates.csv")) == 3
    assert [(row["page"], len(row["answers"])) for row in read_lines("a.jsonl")] == [(1, 2)] * 2


def test_a_chat_sees_the_chosen_pages(ask, alone, monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("w20"))
    assert ask("--chat", "scans/more/b.tiff") == f"{alone(1, 2)}\n"


def test_mistakes_exit_2_with_one_line(ask):
    Path("empty").mkdir()
    for arguments, reason in [
        (["empty", "w20"], "no image or PDF in empty"),
        (["scans/*.jpg", "w20"], "No image or PDF matches"),
        (["absent.pdf", "scans", "w20"], "no file or folder absent.pdf"),
        (["scans", "scans/more"], "Add a question"),
        (["scans", "w20", "--pages", "3-1"], "such as 1-3"),
        (["scans", "w20", "--pages", "3"], "ends at page 1"),
        (["scans", "w20", "--out", "a.xlsx"], "End --out in one of"),
        (["scans", "w20", "--delimiter", ";"], "ends in .csv"),
        (["scans", "w20", "--draft", "scans/notes.txt"], "is for one answer"),
        (["scans", "w20 <image>"], "contains <image>"),
        (["scans", "w20", "--schema", "scans/notes.txt"], "not valid JSON"),
        (["scans", "--question", "w20", "--question", "w20"], "given twice"),
        (["--question", "w20"], "Name some"),
    ]:
        said = ask(*arguments, status=2)
        assert (reason in said, said.count("\n")) == (True, 1), said
