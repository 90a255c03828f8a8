"""How the time and memory of pruning grow, beside the language model's, when a prompt has ten times the images.

Pruning counts all token selection and merging. The weights are random, and the images are encoded beforehand.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from unittest.mock import patch

import torch
from interleaving import seconds
from torch.profiler import ProfilerActivity, profile
from transformers.utils import ModelOutput

from leanvlm.evaluation.shapes import SHAPES, random_model
from leanvlm.evaluation.timing import peak_bytes, trace_events
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.pruning.rows import PROFILER_LABEL
from leanvlm.models.vision.tower_settings import EncoderSettings
from leanvlm.models.vision.vision_encoder import MediaInput
from leanvlm.runtime.hardware import describe, pick_device, pick_dtype, synchronize

METHODS = ("none", "sparsevlm", "fastv", "pyramiddrop", "visionzip", "dart", "divprune")
LABELLED = [f"leanvlm.models.llama.{module}.record_function" for module in ("pruning_decoder", "pruning_layer")]


def prompt(model: PrunedHead, images: int) -> dict[str, object]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    words = torch.randint(3, config.image_token_id, (40,), generator=generator)
    ids = torch.cat([words[:5], torch.full((images * config.image_seq_length,), config.image_token_id), words[5:]])
    pixels = torch.randn(images, 3, *[config.vision_config.image_size] * 2, generator=generator)
    encoded = model.model.encode_batch(MediaInput("image", pixels).to(model), EncoderSettings(attention_stats=True))
    return {"input_ids": ids[None].to(model.device), "mm_encoder_outputs": {"image": encoded}}


def own_seconds(call: Callable[[], ModelOutput], device: torch.device) -> float:
    """Time the spans labelled for the profiler with a stopwatch: the profiler would slow short prompts most."""
    spans = []

    @contextmanager
    def stopwatch(_: str) -> Iterator[None]:
        synchronize(device)
        start = perf_counter()
        yield
        synchronize(device)
        spans.append(perf_counter() - start)

    with patch(LABELLED[0], stopwatch), patch(LABELLED[1], stopwatch):
        whole = seconds(lambda: call()["logits"].cpu())
    return sum(spans) or whole


def own_bytes(call: Callable[[], object], device: torch.device) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = trace_events(profiler)
    spans = [event for event in events if event.get("name") == PROFILER_LABEL]
    parts = [[one for one in events if 0 <= one.get("ts", 0) - span["ts"] <= span["dur"]] for span in spans]
    return max(peak_bytes(part, device) or 0 for part in parts or [events])


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llava-1.5-narrow", choices=[name for name in SHAPES if "llava" in name])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, device = parser.parse_args(), pick_device()
    config = SHAPES[arguments.shape].config()
    model = random_model(config, device, pick_dtype(device, config.dtype))
    prompts = [prompt(model, images) for images in (1, 10)]
    print(f"{describe(device)}\n| Method | ms, 1 image | 10 images | Growth | MB, 1 image | 10 images | Growth |")
    for method in arguments.methods:
        pruning = {"method": method} | ({} if method == "none" else {"keep": 0.33})
        calls = [partial(model, **inputs, pruning=pruning, logits_to_keep=1) for inputs in prompts]
        sizes = [own_bytes(call, device) / 1e6 for call in calls]  # this also warms up
        rounds = [[1000 * own_seconds(call, device) for call in calls] for _ in range(arguments.rounds)]
        times = [*map(median, zip(*rounds, strict=True))]
        cells = [f"{few:.1f} | {many:.1f} | {many / few:.1f}x" for few, many in (times, sizes)]
        print(f"| {'the stock language model' if method == 'none' else method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
