"""Files of requests and of questions, in the formats and layouts that people have."""

import json
from pathlib import Path

import pytest

from leanvlm.batch.request import files_in
from leanvlm.batch.request_file import read_requests
from leanvlm.evaluation.questions import read_questions
from leanvlm.processors.chat_message import Medium
from tests.toolkit.requesting import batch_command, model_flags, picture, read_lines, requests, write_lines

pytestmark = pytest.mark.usefixtures("here")
RECORDS = [
    {"id": "a", "image": "0.png", "question": 'Où, "here";\nor there?', "answers": ["30.90", "b"], "temperature": 0.5},
    {"id": "b", "image": "1.png", "question": "007", "answers": ["1,000"]},
]
ROWS = 'id|image|question|answers|temperature\na|0.png|"Où, ""here"";\nor there?"|"[""30.90"", ""b""]"|0.5\n'
ROWS += 'b|1.png|007|"1,000"|\n'
FILES = {
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode("utf-16"),
    "lines.csv": "\n".join(map(json.dumps, RECORDS)).encode(),
    "commas.csv": ROWS.replace("|", ",").encode(),
    "pandas.csv": ROWS.replace('""30.90"", ""b""', "'30.90', 'b'").replace("|", ",").encode(),
    "excel.csv": f"sep=;\nMy questions;;\n\n{ROWS};;;;\n".replace("|", ";")
    .replace("id;image;question", "ID; Image ;QUESTION")
    .replace(";0.5", ";0,5")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "unicode.txt": ROWS.replace("|", "\t").encode("utf-16"),
}


@pytest.fixture(autouse=True)
def _images(here):
    requests(0)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same(name):
    Path(name).write_bytes(FILES[name])
    assert [
        (one.id, one.question, files_in(one.dialogue), one.options.temperature) for one in read_requests(Path(name))
    ] == [(one["id"], one["question"], [Path(one["image"])], one.get("temperature", 0)) for one in RECORDS]
    with pytest.warns(UserWarning, match="does not use temperature"):
        questions = read_questions([Path(name)])
    for question, record in zip(questions, RECORDS, strict=True):
        assert (question.id, question.answers) == (record["id"], (*record["answers"],))
        assert f"Question: {record['question']}\n" in question.prompt


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", b"0.png,What?\n", "has no header row"),
        ("a.csv", b"image,question,Question\n0.png,a,b\n", "two columns named 'question'"),
        ("a.csv", b'image,question\n0.png,"a\n1.png,b\n', "line 2: a cell that starts with a quotation mark"),
        ("a.csv", b"image,question,\n\n0.png,Red, or blue?\n", "ine 3: this row has 3 cells"),
        ("a.csv", b"image,question\n0.png,caf\xe9\n", "ine 2: this is not UTF-8"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.json", b'[\n{"image": "0.png", "question": "a"},\n]', "line [23]: not valid JSON"),
        ("a.json", b"[1]", "tem 1: not an object"),
        ("a.json", b'[{"image": "0.png", "conversations": ["a"]}]', "'conversations' is a list"),
    ],
    ids=range(9),
)
def test_an_unclear_file_is_refused(name, content, reason):
    Path(name).write_bytes(content)
    for read in (read_requests, lambda path: read_questions([path])):
        with pytest.raises(ValueError, match=reason):
            read(Path(name))


def test_a_bad_first_line_or_row_fails_alone():
    good = json.dumps({"image": "0.png", "question": "a"})
    files = {"a.jsonl": f"[1]\n{good}", "b.jsonl": f"{{\n{good}", "c.txt": f"# mine\n{good}"}
    for name, text in (files | {"d.csv": "image,question\n0.png,a,b\n0.png,a"}).items():
        Path(name).write_text(text)
        assert [bool(one.error) for one in read_requests(Path(name))] == [True, False]


def test_a_count_may_have_a_point_unless_that_is_ambiguous():
    Path("a.csv").write_text("image;question;max_tokens\n" + "".join(f"0.png;a;{one}\n" for one in ("16.0", "1.000")))
    plain, unclear = read_requests(Path("a.csv"))
    assert (repr(plain.options.max_new_tokens), "got '1.000'" in unclear.error) == ("16", True)


def turns(*texts):
    return [{"from": ("human", "gpt")[place % 2], "value": text} for place, text in enumerate(texts)]


LAYOUTS = [
    {"question_id": 7, "image": "b.png", "text": "w20", "label": "no"},
    {"question_id": 8, "image": "b.png", "text": "w21\nw22", "category": "conv"},
    {"id": "c", "image": "b.png", "conversations": turns("<image>\nw23", "w24")},
    {"id": "d", "image": "b.png", "conversations": turns("w25\n<image>", "w26", "w27", "w28")},
]


def test_the_layouts_of_pope_and_llava(cli, llava):
    Path("coco").mkdir()
    picture(1).save("coco/b.png")
    write_lines(LAYOUTS)
    questions = read_questions([Path("requests.jsonl")], Path("coco"))
    assert [(one.id, one.prompt, one.answers, one.metric) for one in questions] == [
        ("7", "w20 Answer yes or no.", ("no",), "yesno"),
        ("8", "w21\nw22", (), "contains"),
        ("c", "w23", ("w24",), "contains"),
        ("d:1", "w25", ("w26",), "contains"),
        ("d:2", "w27", ("w28",), "contains"),
    ]
    flags = "--image-folder", "coco", "--timed", 0, "--method", "none", "--metric", "relaxed", "--json"
    assert len(json.loads(cli("eval", "requests.jsonl", *model_flags(llava), *flags)[1])["replies"]) == 5
    assert cli(*batch_command(llava, "--image-folder", "coco", out="theirs.jsonl"))[0] == 0
    first = [{"type": "text", "text": "w25"}, {"type": "image", "path": "1.png"}]
    talk = [{"role": role, "content": one} for role, one in (("user", first), ("assistant", "w26"), ("user", "w27"))]
    plain = [
        {"id": name, "image": "1.png", "question": text} for name, text in ((7, "w20"), (8, "w21\nw22"), ("c", "w23"))
    ]
    write_lines([*plain, {"id": "d", "messages": talk}])
    cli(*batch_command(llava))
    assert read_lines("theirs.jsonl") == read_lines()


def test_placeholders_and_images_must_pair_up():
    write_lines(
        [{"images": ["0.png", "1.png"], "conversations": turns(text)} for text in ("<image>a<image>", "<image>a")]
    )
    paired, unpaired = read_requests(Path("requests.jsonl"))
    assert paired.dialogue[0].parts == [Medium("image", Path("0.png")), "a", Medium("image", Path("1.png"))]
    assert "2 image files for 1 <image>" in unpaired.error
