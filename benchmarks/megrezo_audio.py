"""The time to preprocess and encode an audio clip, at Megrez-3B-Omni's audio shape with random weights."""

from functools import partial
from statistics import median

import numpy as np
import torch
from interleaving import interleaved, ratio

from leanvlm import MegrezOConfig, MegrezOModel
from leanvlm.evaluation.shapes import random_model
from leanvlm.evaluation.workloads import synthetic_megrez_processor
from leanvlm.runtime.hardware import describe, pick_device, pick_dtype, synchronize

SECONDS, ROUNDS = (3, 30), 5


@torch.no_grad()
def main() -> None:
    device = pick_device()
    # The audio encoder has its default sizes. The other parts do not run, so they are small.
    config = MegrezOConfig(
        hidden_size=2560, num_hidden_layers=4, intermediate_size=8, vocab_size=8, vision_config={"num_hidden_layers": 1}
    )
    encoder = random_model(config, device, pick_dtype(device, torch.bfloat16)).model
    assert isinstance(encoder, MegrezOModel)
    processor, noise = synthetic_megrez_processor(config), np.random.default_rng(0)

    def encode(samples: np.ndarray) -> None:
        encoder.get_audio_features(processor.process_audio(samples))
        synchronize(device)

    short, long = interleaved(*(partial(encode, noise.uniform(-1, 1, 16000 * one)) for one in SECONDS), rounds=ROUNDS)
    print(f"{describe(device)}; {encoder.dtype}; medians of {ROUNDS} rounds")
    print(f"{SECONDS[0]} s: {median(short):.2f} s. {SECONDS[1]} s: {median(long):.2f} s.\nRatio: {ratio(long, short)}")


if __name__ == "__main__":
    main()
