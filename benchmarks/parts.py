"""What the kernels, int8, downscaling and `auto` each give, and the vision encoder's rate on a CPU."""

from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from interleaving import interleaved, ratio
from torch.nn.functional import linear

import leanvlm
from leanvlm.cli import terminal
from leanvlm.defaults import QUANTIZATIONS
from leanvlm.evaluation.evaluator import Evaluator
from leanvlm.evaluation.questions import read_questions, spread_sample
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.idefics3.merging_tower import MergingTower
from leanvlm.runtime.hardware import describe, device_of, dtype_name

ALL_TILES = 64
PARTS = {
    "kernels": leanvlm.NoPruning(tower=leanvlm.TowerSettings(tiles=ALL_TILES)),
    "kernels, downscaling": leanvlm.Downscale(tower=leanvlm.TowerSettings(in_processor=True)),
    "kernels, auto": leanvlm.Auto(),
}


@torch.no_grad()
def encoder_rates(models: Sequence[PrunedHead], rounds: int = 5) -> str:
    """On one tile with no merging, as a share of the rate of a bare product of the MLP's size."""
    towers = [part for model in models for part in model.modules() if isinstance(part, MergingTower)]
    tower = towers[0]
    config, patches = tower.config, tower.embeddings.num_patches
    width, inner, edge = config.hidden_size, config.intermediate_size, config.to_dict()["image_size"]
    products = config.num_hidden_layers * (2 + (4 * width + 2 * patches) / inner)  # as many take as many operations
    tile, states, weight = (
        torch.randn(shape, dtype=tower.dtype) for shape in ((1, 3, edge, edge), (patches, width), (inner, width))
    )
    calls = [partial(one.run_groups, tile, torch.arange(patches)[None]) for one in towers]
    repeats = round(products)
    bare, *times = interleaved(lambda: sum(len(linear(states, weight)) for _ in range(repeats)), *calls, rounds=rounds)
    bare = [seconds * products / repeats for seconds in bare]
    shares = ", ".join(
        f"{ratio(bare, own, 2)} with quantize {name}" for name, own in zip(QUANTIZATIONS, times, strict=True)
    )
    rate = 2 * patches * width * inner * products / min(bare) / 1e9
    return f"A bare product does {rate:.0f} GFLOP/s. The encoder's rate over it: {shares}."


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--timed", type=int, default=2, help="how many questions of each file")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="as for leanvlm eval")
    arguments = parser.parse_args()
    questions = spread_sample(read_questions(arguments.questions), arguments.timed)
    engine = leanvlm.Engine(arguments.model, device="cpu")
    evaluator = Evaluator.for_questions(engine, questions, arguments.work, None, terminal)
    candidates = [
        evaluator.candidate(f"{part} {kind}", one, kind) for part, one in PARTS.items() for kind in QUANTIZATIONS
    ]
    times = {
        name: sum(own) / len(own) for name, own in evaluator.times([evaluator.stock, *candidates], questions).items()
    }
    rows = [["stock", f"{times['stock']:.2f} s", "-"]]
    for part in PARTS:
        seconds = (times[f"{part} {kind}"] for kind in QUANTIZATIONS)
        rows.append([part, *(f"{one:.2f} s, {times['stock'] / one:.2f}x" for one in seconds)])
    print(f"{describe(device_of(engine.model))}; means of {len(questions)} questions\n")
    print(terminal.markdown_table(["", dtype_name(engine.dtype), "int8"], rows), end="\n\n")
    print(encoder_rates([engine.model, evaluator.int8_engine.model]))


if __name__ == "__main__":
    main()
