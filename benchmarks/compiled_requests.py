"""Time one request, from its pixels on the device: the stock model beside a pruned one, eager and compiled.

The weights are random, and the pruning is the shape's default.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from statistics import median
from time import perf_counter

import torch
from transformers import BatchFeature, CompileConfig

from leanvlm.cli.options import positive_integer
from leanvlm.cli.terminal import markdown_table
from leanvlm.evaluation.shapes import SHAPES, random_model
from leanvlm.evaluation.timing import TokenClock, stock_twin, wait_for
from leanvlm.evaluation.workloads import synthetic_workload
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.processors.media.image_reading import read_image
from leanvlm.runtime.hardware import describe, dtype_name, pick_device, pick_dtype, to_model

Times = tuple[float, float | None]  # to the first token, and of a step
WARM_UPS = 3  # one compiles, and the next ones record


def by_generate(model: PrunedHead, inputs: BatchFeature, tokens: int, **options: object) -> Times:
    wait_for(model)
    clock, start = TokenClock(), perf_counter()
    model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=clock, **options)
    return clock.times[0] - start, (clock.times[-1] - clock.times[0]) / (tokens - 1) if tokens > 1 else None


def by_forward(forward: Callable[..., dict[str, torch.Tensor]], inputs: BatchFeature) -> Times:
    """transformers' `generate` never compiles a prefill. This one writes no cache, which flatters it."""
    start = perf_counter()
    forward(**inputs, use_cache=False, logits_to_keep=1)["logits"].argmax().item()
    return perf_counter() - start, None


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=positive_integer, default=5)
    parser.add_argument("--new-tokens", type=positive_integer, default=32)
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    arguments = parser.parse_args()
    shape, device = SHAPES[arguments.shape], pick_device(arguments.device)
    config, picture = shape.config(), read_image(str(files("leanvlm") / "sample.png"))
    model = random_model(config, device, pick_dtype(device, config.dtype))
    inputs = to_model(synthetic_workload(config, picture.resize(shape.image_size or picture.size))([0]), model)
    mode = "reduce-overhead" if arguments.backend == "inductor" else None
    stock, compiling = stock_twin(model), CompileConfig(backend=arguments.backend, mode=mode)
    ours, theirs = (partial(by_generate, one, inputs, arguments.new_tokens) for one in (model, stock))
    sides: dict[str, Callable[[], Times]] = {
        "stock": theirs,
        "pruned": ours,
        "pruned, compiled": partial(ours, compile_config=compiling),
        "stock, steps compiled": partial(theirs, cache_implementation="static", compile_config=compiling),
        "stock, prefill compiled": partial(by_forward, torch.compile(stock, **compiling.to_dict()), inputs),
    }
    print(f"{arguments.shape} with random weights; {describe(device)}; {dtype_name(model.dtype)}\n")
    for name, side in sides.items():
        start = perf_counter()
        last = [side() for _ in range(WARM_UPS)][-1]
        print(f"{name}: warm after {perf_counter() - start:.1f} s, with a first token after {1000 * last[0]:.1f} ms")
    rounds, rows = [{name: side() for name, side in sides.items()} for _ in range(arguments.rounds)], []
    for name in sides:
        first, steps = median(one[name][0] for one in rounds), [step for one in rounds if (step := one[name][1])]
        speedup = median(one["stock"][0] / one[name][0] for one in rounds)
        rows.append([name, f"{1000 * first:.1f}", f"{speedup:.2f}x", f"{1000 * median(steps):.2f}" if steps else "-"])
    print(f"\n{markdown_table(['', 'First token, ms', 'Speed-up', 'Decoding step, ms'], rows)}")


if __name__ == "__main__":
    main()
