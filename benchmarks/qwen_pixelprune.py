"""Time the first token with PixelPrune at Qwen3-VL-2B's shape, with random weights: stock, ours and the authors'."""

import json
import shlex
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory

import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import BatchFeature

from leanvlm.cli import terminal
from leanvlm.evaluation.scoreboard import speed
from leanvlm.evaluation.shapes import SHAPES, random_model
from leanvlm.evaluation.timing import Candidate, stock_twin, time_request
from leanvlm.evaluation.workloads import synthetic_workload
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.pruning.pixelprune import PixelPrune
from leanvlm.models.vision.predictive_coding import find_unpredicted
from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.page_files import find_files
from leanvlm.runtime.hardware import describe
from leanvlm.storage.files import Json
from leanvlm.storage.journal import Journal

CPU = torch.device("cpu")


def inputs_for(config: PrunedConfigMixin, image: Path) -> BatchFeature:
    return synthetic_workload(config, read_image(image))([0])


def kept_cells(inputs: BatchFeature) -> torch.Tensor:
    _, rows, columns = inputs["image_grid_thw"][0].tolist()
    return find_unpredicted(inputs["pixel_values"].view(rows // 2, columns // 2, -1)).flatten()


def ask(worker: Popen[str], folder: Path, task: str, inputs: BatchFeature) -> Json:
    assert worker.stdin and worker.stdout
    save_file({name: one.contiguous() for name, one in inputs.items()}, file := folder / "inputs.safetensors")
    print(json.dumps([task, str(file)]), file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{worker.args!r} ended without an answer. Its error is above.")
    return json.loads(line)


def own_seconds(candidate: Candidate, inputs: BatchFeature) -> float:
    return time_request(candidate, lambda: inputs, 1)["first_token"]


def in_turn(timers: dict[str, Callable[[BatchFeature], float]], inputs: BatchFeature, turn: int) -> dict[str, float]:
    names = [*timers][turn % len(timers) :] + [*timers][: turn % len(timers)]
    return {name: timers[name](inputs) for name in names}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs=2, action="append", required=True, metavar=("FOLDER", "TIMED"))
    parser.add_argument("--authors", metavar="COMMAND", help="starts pixelprune_worker.py where their package runs")
    parser.add_argument("--shape", default="qwen3-vl-2b", choices=["qwen3-vl-2b", "qwen3-vl-tiny"])
    parser.add_argument("--journal", type=Path, help="keeps the results, to resume")
    arguments = parser.parse_args()
    journal = Journal(arguments.journal, {name: vars(arguments)[name] for name in ("images", "authors", "shape")})
    config = SHAPES[arguments.shape].config()
    model, rows = random_model(config, CPU, torch.float32), []
    candidates = Candidate("stock", stock_twin(model)), Candidate("leanvlm", model, PixelPrune())
    timers: dict[str, Callable[[BatchFeature], float]] = {one.name: partial(own_seconds, one) for one in candidates}
    with ExitStack() as stack:
        if arguments.authors:
            folder, command = Path(stack.enter_context(TemporaryDirectory())), shlex.split(arguments.authors)
            (folder / "config.json").write_text(config.to_json_string(use_diff=False), encoding="utf-8")
            worker = stack.enter_context(Popen([*command, folder / "config.json"], stdin=PIPE, stdout=PIPE, text=True))
            timers["authors"] = lambda inputs: ask(worker, folder, "time", inputs)["seconds"]
        in_turn(timers, synthetic_workload(config, Image.new("RGB", (256, 256)))([0]), 0)  # to warm up
        for name, timed in arguments.images:
            shares, equal = {}, 0
            for image in find_files([Path(name)], lambda error: terminal.say(str(error))):
                kept = kept_cells(inputs := inputs_for(config, image))
                shares[image] = float(kept.float().mean())
                if arguments.authors:
                    equal += ask(worker, folder, "cells", inputs)["cells"] == kept.nonzero()[:, 0].tolist()
            ordered = sorted(shares, key=shares.__getitem__)
            sample = [ordered[int((step + 0.5) * len(ordered) / int(timed))] for step in range(int(timed))]
            rounds = [
                journal.result(str(image), partial(in_turn, timers, inputs_for(config, image), turn))
                for turn, image in enumerate(sample)
            ]
            times = {own: speed(*([one[key] for one in rounds] for key in (own, "stock"))) for own in timers}
            cells = [f"{one['seconds']:.1f} s" for one in times.values()]
            cells[1:] = [
                f"{cell}, {terminal.speedup_cell(one['speedup'])}"
                for cell, one in [*zip(cells, times.values(), strict=True)][1:]
            ]
            kept_share = f"{fmean(shares.values()):.0%}, {fmean(map(shares.__getitem__, sample)):.0%}"
            rows.append([name, kept_share, f"{equal}/{len(shares)}" if arguments.authors else "-", *cells])
    print(f"{arguments.shape} with random weights; {describe(CPU)}; float32\n")
    print(terminal.markdown_table(["Images", "Cells kept: all, timed", "Same cells as the authors", *timers], rows))


if __name__ == "__main__":
    main()
