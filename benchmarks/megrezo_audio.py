"""The time from a clip's samples to its tokens, at Megrez-3B-Omni's audio shape with random weights."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from interleaving import interleaved

from leanvlm import MegrezOConfig
from leanvlm.evaluation.shapes import random_model
from leanvlm.evaluation.workloads import synthetic_megrez_processor
from leanvlm.hardware import describe, pick_device, pick_dtype, synchronize

SECONDS, ROUNDS = (3, 30), 5


@torch.no_grad()
def encode(model: Any, processor: Any, samples: np.ndarray) -> None:
    model.get_audio_features(processor.process_audio(samples))
    synchronize(model.device)


def main() -> None:
    device = pick_device("auto")
    unused = {
        "num_hidden_layers": 4,
        "intermediate_size": 8,
        "vocab_size": 8,
        "vision_config": {"num_hidden_layers": 1},
    }
    config = MegrezOConfig(hidden_size=2560, **unused)  # the audio tower's sizes are the defaults
    model = random_model(config, device, pick_dtype(device, torch.bfloat16, "auto"))
    processor, noise = synthetic_megrez_processor(config), np.random.default_rng(0)
    calls: list[Callable[[], Any]] = [
        partial(encode, model, processor, noise.uniform(-1, 1, 16000 * seconds)) for seconds in SECONDS
    ]
    short, long = interleaved(calls, ROUNDS)
    ratios = sorted(theirs / own for own, theirs in zip(short, long, strict=True))
    print(f"{describe(device)}; {model.dtype}; medians of {ROUNDS} rounds")
    print(f"{SECONDS[0]} s: {median(short):.2f} s. {SECONDS[1]} s: {median(long):.2f} s.")
    print(f"Ratio: {median(ratios):.1f} ({ratios[0]:.1f}-{ratios[-1]:.1f})")


if __name__ == "__main__":
    main()
