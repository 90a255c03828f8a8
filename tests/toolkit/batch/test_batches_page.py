"""The manual's examples of batches and chat run as they are written, on a toy. The launcher is accelerate's own."""

import os
import shlex
import subprocess
import sys
from io import StringIO
from pathlib import Path

from tests.test_manual import blocks
from tests.toolkit.launching import LOOPBACK, PATIENCE, free_port
from tests.toolkit.requesting import picture, read_lines


def test_the_page(cli, llava, here, monkeypatch, capfd):
    for seed, name in enumerate(("photo.jpg", "before.png", "after.png")):
        picture(seed).save(name)
    Path("requests.jsonl").write_text(*blocks("commands.md", "json"))
    batch, chat = map(shlex.split, blocks("commands.md", "sh", "A file of requests", "Chat"))
    launched = shlex.split(*blocks("deploying.md", "sh", "Several processes"))
    flags = ["--model", str(llava), "--max-new-tokens", "16", "--dtype", "float32"]

    assert cli(*batch[1:], *flags)[:2] == (0, "answers.jsonl: 3 answered, 0 answered earlier, 0 failed\n")
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(free_port())]
    done = subprocess.run(
        [*launcher, *launched[2:], *flags], env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout.count("3 answered")) == (0, 1), done.stderr
    assert read_lines("shared.jsonl") == read_lines()

    monkeypatch.setattr("sys.stdin", StringIO("What colour is it?"))
    answers = cli(*chat[1:], *flags)[1]
    assert answers.splitlines()[0] == read_lines()[0]["answer"]
    exec("".join(blocks("python.md", "python", "Chat")).replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(llava)), {})
    assert capfd.readouterr().out == answers
