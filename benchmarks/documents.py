"""Convert a folder of pages with `leanvlm ask`, the stock model and other runtimes, each in a process of its own.

It needs Linux, for the peak memory. A runtime that is done is not run again.
"""

import json
import os
import shutil
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TypedDict

from workers import add_peer_arguments, as_scored, peer_answers, peer_commands, started

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.questions import Question, read_questions
from leanvlm.runtime.hardware import describe, pick_device
from leanvlm.storage.work_folder import WorkFolder


class Converted(TypedDict):
    texts: list[str]
    seconds: float
    loading: float | None  # the part of them before it took the first page
    peak_bytes: int


def by_peer(command: Sequence[str], pages: Sequence[Question]) -> Converted:
    start = perf_counter()
    worker, ready = started(command), perf_counter()
    texts, end = peer_answers(worker, pages), perf_counter()
    return {"texts": texts, "seconds": end - start, "loading": ready - start, "peak_bytes": peak_at_end(worker)}


def by_command(model: str, pages: Sequence[Question], flags: Sequence[str]) -> Converted:
    with TemporaryDirectory() as folder:
        for number, page in enumerate(pages):
            shutil.copy(page.image, Path(folder, f"{number:05}{page.image.suffix}"))
        command = [sys.executable, "-m", "leanvlm", "ask", folder, pages[0].prompt, "--model", model, "--json", *flags]
        start, process = perf_counter(), Popen(command, stdout=PIPE, text=True)
        texts, peak = [json.loads(line)["answer"] for line in process.stdout or ()], peak_at_end(process)
        return {"texts": texts, "seconds": perf_counter() - start, "loading": None, "peak_bytes": peak}


def peak_at_end(process: Popen[str]) -> int:
    if process.stdin:
        process.stdin.close()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{process.args!r} failed. Its error is above.")
    return usage.ru_maxrss << 10


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="one for each page, all with the same prompt")
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--copies", type=int, default=0, help="also convert a folder with so many of each page")
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    pages, work, hardware = read_questions([arguments.questions]), WorkFolder(arguments.work), describe(pick_device())
    ours = partial(by_command, arguments.model, flags=())
    by_command(arguments.model, pages[:1], ["--max-new-tokens", "1"])  # it builds its graphs once
    sides = {name: (partial(by_peer, command), command, pages) for name, command in peer_commands(arguments).items()}
    sides["leanvlm"] = ours, [arguments.model], pages
    if arguments.copies:
        sides[f"leanvlm, {arguments.copies * len(pages)} pages"] = ours, [arguments.model], pages * arguments.copies
    processor, rows = leanvlm.load_processor(arguments.model), []
    stock = None
    for name, (convert, command, own) in sides.items():
        key = hardware, command, [one.image_digest for one in own]
        done = work.value("documents", key, partial(convert, own))
        score = sum(page.score(as_scored(processor, text), "") for page, text in zip(own, done["texts"], strict=True))
        stock = stock or (score / len(own), done["seconds"] / len(own))
        cells = f"{score / len(own):.3f}", f"{score / len(own) / stock[0]:.1%}", f"{done['seconds']:.0f}"
        loading = "-" if done["loading"] is None else f"{done['loading']:.0f}"
        speedup = stock[1] * len(own) / done["seconds"]
        rows.append([name, *cells, loading, f"{speedup:.2f}x", f"{done['peak_bytes'] / 1e6:.0f}"])
    header = ["", "Score", "Share of stock", "Seconds", "Of them, loading", "Speed-up", "Peak memory, MB"]
    print(f"{hardware}; {len(pages)} pages", terminal.markdown_table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
