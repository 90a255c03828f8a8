"""Convert a folder of pages with `leanvlm ask`, the stock model and other runtimes, each in a process of its own.

It needs Linux, for the peak memory. A runtime that is done is not run again.
"""

import json
import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TypedDict

from PIL import Image, ImageDraw
from workers import add_peer_arguments, as_scored, peer_answers, peer_commands, started

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, read_questions
from leanvlm.runtime.hardware import describe, pick_device
from leanvlm.storage.work_folder import WorkFolder

SHORT_TOKENS = 32
SINGLE_RUNS = 5  # a single page's peak varies with the heap's layout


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


def by_command(model: str, pages: Sequence[Question], flags: Sequence[str] = ()) -> Converted:
    with TemporaryDirectory() as folder:
        for number, page in enumerate(pages):
            shutil.copy(page.image, Path(folder, f"{number:05}{page.image.suffix}"))
        command = [sys.executable, "-m", "leanvlm", "ask", folder, pages[0].prompt, "--model", model, "--json", *flags]
        command += [] if "--max-new-tokens" in flags else ["--max-new-tokens", str(METRICS[pages[0].metric].new_tokens)]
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


def speed_table(arguments: Namespace, pages: Sequence[Question]) -> str:
    work, hardware = WorkFolder(arguments.work), describe(pick_device())
    processor = leanvlm.load_processor(arguments.model)
    sides = {name: (command, partial(by_peer, command)) for name, command in peer_commands(arguments).items()}
    sides["leanvlm"] = [arguments.model], partial(by_command, arguments.model)
    for name, flags in arguments.variant:
        sides[name] = [arguments.model, flags], partial(by_command, arguments.model, flags=shlex.split(flags))
    rows, results = [], []
    for name, (command, convert) in sides.items():
        done = work.value(
            "documents", (hardware, command, [one.image_digest for one in pages]), partial(convert, pages)
        )
        scores = [page.score(as_scored(processor, text), "") for page, text in zip(pages, done["texts"], strict=True)]
        results.append((fmean(scores), done["seconds"]))
        (stock_score, stock_seconds), (score, seconds) = results[0], results[-1]
        loading = "-" if done["loading"] is None else f"{done['loading']:.0f}"
        cells = (
            f"{score:.3f}",
            f"{score / stock_score:.1%}",
            f"{seconds:.0f}",
            loading,
            f"{stock_seconds / seconds:.2f}x",
        )
        rows.append([name, *cells, f"{done['peak_bytes'] / 1e6:.0f}"])
    header = ["", "Score", "Share of stock", "Seconds", "Of them, loading", "Speed-up", "Peak memory, MB"]
    return terminal.markdown_table(header, rows)


def numbered(page: Question, number: int, folder: Path) -> Question:
    """A copy with a number in its corner. A page that came twice would be taken from the cache."""
    image = Image.open(page.image).convert("RGB")
    ImageDraw.Draw(image).text((0, 0), str(number), "black")
    image.save(file := folder / f"{number}.jpg")
    return replace(page, image=file)


def memory_table(arguments: Namespace, pages: list[Question]) -> str:
    """Each answer is cut short, to be quick."""
    work, hardware, rows = WorkFolder(arguments.work), describe(pick_device()), []
    counts = sorted({1, len(pages), min(2, arguments.memory) * len(pages), arguments.memory * len(pages)})
    with TemporaryDirectory() as folder:
        many = [numbered(page, number, Path(folder)) for number, page in enumerate(pages * arguments.memory)]
        for name, count, flags in [("stock", 1, ["--method", "none"]), *(("leanvlm", count, []) for count in counts)]:
            flags = [*flags, "--max-new-tokens", str(SHORT_TOKENS)]
            key = hardware, arguments.model, flags, count, [one.image_digest for one in pages]
            convert, runs = partial(by_command, arguments.model, many[:count], flags), SINGLE_RUNS if count == 1 else 1
            peaks = [work.value("memory", (key, run), convert)["peak_bytes"] / 1e6 for run in range(runs)]
            rows.append(
                [f"{name}, {count}", f"{median(peaks):.0f}" + f" ({min(peaks):.0f}-{max(peaks):.0f})" * (runs > 1)]
            )
    return terminal.markdown_table(["Pages", "Peak memory, MB"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="one for each page, all with the same prompt")
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--memory", type=int, metavar="N", help="only compare the memory, for up to N of each page")
    parser.add_argument(
        "--variant", nargs=2, action="append", default=[], metavar=("NAME", "FLAGS"), help="for one more leanvlm ask"
    )
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    pages = read_questions([arguments.questions])
    for flags in ("", *(flags for _, flags in arguments.variant)):  # only a first run builds the graphs
        by_command(arguments.model, pages[:1], [*shlex.split(flags), "--max-new-tokens", "1"])
    table = (memory_table if arguments.memory else speed_table)(arguments, pages)
    print(f"{describe(pick_device())}; {len(pages)} pages", table, sep="\n\n")


if __name__ == "__main__":
    main()
