"""What reaches the terminal, and how a command ends."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unicodedata import bidirectional, category

import pytest

from leanvlm.cli.main import main
from leanvlm.cli.terminal import emit, markdown_table, visible
from tests.qwen_toys import page
from tests.toolkit.launching import environment_with
from tests.toolkit.requesting import batch_command, model_flags, picture, read_lines, write_lines

pytestmark = pytest.mark.usefixtures("here")
ROOT = Path(__file__).parents[3]
NASTY, SHOWN = "a\x1b[2J\x07\x9b\u202e\x08z", r"a\x1b[2J\x07\x9b\u202e\x08z"
LATIN = os.fsdecode(b"caf\xe9")
PUBLISHED = "perplexity-ai/pplx-embed-v2-context-9b-preview"


def is_control(character):
    directs = bidirectional(character) in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return character not in "\n\t" and (directs or category(character) in ("Cc", "Cs", "Zl", "Zp"))


def test_controls_are_escaped_and_nothing_else():
    characters = [*map(chr, range(0x10000))]
    assert [one for one in characters if visible(one) != one] == [*filter(is_control, characters)]
    assert not any(map(is_control, visible("".join(characters))))


def test_a_cell_stays_one_cell():
    assert markdown_table(["File"], [["a|b\n\r" + LATIN]]).splitlines()[2:] == [r"| a\|b\n\rcaf\xe9 |"]


def test_a_terminal_that_lacks_a_character(monkeypatch):
    monkeypatch.setattr(sys, "stdout", TextIOWrapper(written := BytesIO(), "latin-1"))
    emit("é図")
    assert written.getvalue() == b"\xe9\\u56f3\n"


def test_answers_names_and_errors_are_escaped(cli, llava):
    model = Path(shutil.copytree(llava, f"{NASTY} model"))
    words = model / "tokenizer.json"
    words.write_text(re.sub(r'"w(?!20")(\d+)"', lambda match: json.dumps(NASTY + match[1]), words.read_text()))
    picture(0).save("0.png")
    write_lines([{"image": name, "question": "w20"} for name in ("0.png", NASTY)])
    write_lines([{"image": "0.png", "question": "w20"}], "questions.jsonl")
    for arguments in (
        ("ask", "0.png", "w20"),
        ("mix", "w20"),
        ("ask", NASTY, "w20"),
        ("ask", f"--{NASTY}"),
        ("ask", "--batch", "requests.jsonl", "--out", f"{NASTY}.jsonl"),
        ("eval", "questions.jsonl", "--timed", 0, "--work", f"{NASTY} {LATIN}"),
    ):
        _, out, said = cli(*arguments, *model_flags(model))
        assert SHOWN in out + said
        assert not any(map(is_control, out + said.replace("\r", ""))), arguments  # a progress bar returns
    assert NASTY in read_lines(f"{NASTY}.jsonl")[0]["answer"]
    assert NASTY in json.loads(cli("ask", "0.png", "w20", "--json", *model_flags(model))[1])["answer"]


def test_names_that_are_not_utf8(cli, llava, retriever, monkeypatch):
    Path(LATIN).mkdir()
    monkeypatch.chdir(LATIN)
    page(48, 32).save(f"{LATIN}|\n.png")
    page(32, 48, 1).save(f"{LATIN}.pdf", title="a")
    assert cli("index", ".", "--model", retriever, "--out", LATIN, "--min-pixels", 64, "--max-pixels", 2048)[0] == 0
    status, out, _ = cli("search", LATIN, "a", "--draw")
    assert (status, len(out.splitlines()), r"caf\xe9\|\n.png" in out, r"caf\xe9.pdf" in out) == (0, 4, True, True)
    assert all(Path(hit["file"]).is_file() for hit in json.loads(cli("search", LATIN, "a", "--json")[1])["hits"])
    write_lines([{"image": f"{LATIN}|\n.png", "question": "w20"}])
    assert cli(*batch_command(llava, out=f"{LATIN}.jsonl"))[0] == 0
    status, _, said = cli("convert", llava, f"{LATIN} model")
    assert (status, "is not valid text. Write it in UTF-8" in said) == (2, True)


def test_a_line_in_another_encoding_does_not_end_a_chat(cli, llava, monkeypatch):
    picture(0).save("0.png")
    monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(b"caf\xe9\nw20\n"), "utf-8"))
    status, out, _ = cli("ask", "--chat", "0.png", "--json", *model_flags(llava))
    assert (status, [next(iter(json.loads(line))) for line in out.splitlines()]) == (1, ["error", "answer"])


@pytest.mark.parametrize("name", ["ask", "mix", "help"])
def test_a_closed_pipe_ends_quietly(llava, monkeypatch, capfd, name):
    picture(0).save("0.png")
    reading, writing = os.pipe()
    os.close(reading)
    words = {"ask": ["ask", "0.png", "w20"], "mix": ["mix", "w20"], "help": ["--help"]}[name]
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes, as exiting does
        patch.setattr(sys, "stdout", pipe)
        capfd.readouterr()
        try:
            assert main([*words, *map(str, model_flags(llava))]) == 141
        except SystemExit as stop:
            assert (name, stop.code) == ("help", 0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("command", "status"),
    [([Path(sys.executable).with_name("leanvlm")], 130), (None, 7)],
)
def test_ctrl_c_while_the_package_is_imported(here, command, status):
    """A stand-in for torch presses it. A program that only imports leanvlm gets its `KeyboardInterrupt`."""
    Path("torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    program = "try: import leanvlm\nexcept KeyboardInterrupt: exit(7)"
    done = subprocess.run(
        [*(command or [sys.executable, "-c", program]), "ask", "leanvlm"],
        env=environment_with(here),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        capture_output=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (status, b"", b"")


def test_nothing_advises_installing_leanvlm_by_name():
    folders = "toolkit", "conversions", "processors", "models", "generation", "utils", "docs"
    files = [ROOT / "README.md", *(file for name in folders for file in (ROOT / name).rglob("*.[pm][yd]"))]
    assert [file for file in files if re.search(r"leanvlm\[|pip install \W?leanvlm", file.read_text())] == []


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (None, []),
        ({"model_type": "llava"}, []),
        ({"model_type": "qwen2_vl"}, ["--family chunked ./model"]),
        ({"model_type": "qwen2_vl", "quantization_config": {"quant_method": "awq"}}, []),
        ({"model_type": "pplx_contextual_qwen3_5"}, ["./model"]),
    ],
)
def test_a_wrong_retrieval_model_names_the_published_one(cli, config, advice):
    picture(0).save("0.png")
    if config:
        Path("model").mkdir()
        Path("model/config.json").write_text(json.dumps(config))
    status, _, said = cli("index", "0.png", "--out", "index", "--model", "./model")
    assert (status, PUBLISHED in said, re.findall(r"leanvlm convert (.*?) OUT", said)) == (2, True, advice)
    assert PUBLISHED in cli("index", "0.png", "--out", "index")[2]
