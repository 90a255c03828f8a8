"""The time of SmolVLM's vision encoder for one tile with nothing merged, beside that of its bare matrix products."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from interleaving import interleaved, ratio
from torch import Tensor, nn
from torch.nn.functional import linear

import leanvlm
from leanvlm.cli.terminal import markdown_table
from leanvlm.models.kernels.int8 import with_int8
from leanvlm.runtime.hardware import describe, pick_device


def bare_products(tower: Any, is_int8: bool) -> Callable[[], None]:
    """Those of the linear layers, and the two of each attention head, which never run in int8."""
    patches, layers, dtype = tower.embeddings.num_patches, tower.encoder.layers, torch.int8 if is_int8 else tower.dtype
    weights = [one.weight for one in layers.modules() if isinstance(one, nn.Linear)]
    weights = [(100 * weight).to(dtype) for weight in weights]
    inputs = {size: torch.ones(patches, size, dtype=dtype) for size in {weight.shape[1] for weight in weights}}
    head = torch.ones(patches, layers[0].self_attn.head_dim, dtype=tower.dtype)

    def multiply(states: Tensor, weight: Tensor) -> Tensor:
        return torch._int_mm(states, weight.T) if is_int8 else linear(states, weight)

    def run() -> None:
        for weight in weights:
            multiply(inputs[weight.shape[1]], weight)
        for _ in range(len(layers) * layers[0].self_attn.num_heads):
            linear(head, head) @ head

    return run


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    engine = leanvlm.Engine(arguments.model, device="cpu")
    models = {
        "torch": engine.model,
        "torch, int8": with_int8(engine.model),
        "default": engine.runtime_for(engine.pruning).model,
    }
    towers: dict[str, Any] = {name: model.model.vision_model for name, model in models.items()}
    tower = towers["torch"]
    tile = torch.randn(1, 3, *[tower.config.image_size] * 2, dtype=tower.dtype)
    calls = {"stock": partial(tower, tile)}
    calls |= {
        name: partial(own.run_groups, tile, torch.arange(tower.embeddings.num_patches)[None])
        for name, own in towers.items()
    }
    half, int8, *times = interleaved(bare_products(tower, False), bare_products(tower, True), *calls.values(), rounds=9)
    rows = [
        [name, f"{median(own):.2f}", ratio(times[0], own, 2, "x"), ratio(half, own, 2), ratio(int8, own, 2)]
        for name, own in zip(calls, times, strict=True)
    ]
    header = ["", "Seconds", "Speed-up", "Share of the bare products' rate", "Of theirs in int8"]
    print(describe(pick_device()), markdown_table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
