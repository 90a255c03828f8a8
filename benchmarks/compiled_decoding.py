"""Time decoding from the dynamic KV cache and, compiled, from a static one: the stock model beside a pruned one.

The weights are random, and the pruning is the shape's default. On the CPU, `generate` does not compile.
"""

from argparse import ArgumentParser
from functools import partial
from importlib.resources import files
from time import perf_counter

from transformers import CompileConfig

from leanvlm.cli.terminal import markdown_table
from leanvlm.evaluation.benchmark import summarise
from leanvlm.evaluation.shapes import SHAPES, random_model
from leanvlm.evaluation.timing import Candidate, stock_twin, time_request
from leanvlm.evaluation.workloads import synthetic_workload
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.processors.media.image_reading import read_image
from leanvlm.runtime.hardware import describe, dtype_name, pick_device, pick_dtype

BASELINE = "stock, static"


def candidates(model: PrunedHead) -> list[Candidate]:
    """With `fullgraph`, a step that is not one graph is an error."""
    config = None if model.device.type == "cpu" else CompileConfig(fullgraph=True)
    static, settings = {"cache_implementation": "static", "compile_config": config}, model.config.pruning_settings()
    plain = [Candidate("stock", stock_twin(model)), Candidate(settings.method, model, settings)]
    return [*plain, *(one._replace(name=f"{one.name}, static", decoding=static) for one in plain)]


def cell(values: dict[str, float], scale: float = 1) -> str:
    return "{:.2f} ({:.2f}-{:.2f})".format(*(scale * values[name] for name in ("median", "min", "max")))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.rounds, arguments.new_tokens - 1) < 1:
        parser.error("--batch and --rounds must be at least 1, and --new-tokens at least 2")
    shape, device = SHAPES[arguments.shape], pick_device(arguments.device)
    config, picture = shape.config(), read_image(str(files("leanvlm") / "sample.png"))
    inputs = synthetic_workload(config, picture.resize(shape.image_size or picture.size))(range(arguments.batch))
    model = random_model(config, device, pick_dtype(device, config.dtype))
    timed, everyone = partial(time_request, prepare=inputs.copy, new_tokens=arguments.new_tokens), candidates(model)
    print(f"{arguments.shape} with random weights; {describe(device)}; {dtype_name(model.dtype)}")
    print("Batch {batch}, {new_tokens} new tokens. Median (least-most) of {rounds} rounds.".format(**vars(arguments)))
    print(f"Steps on the static cache are {'not ' * (device.type == 'cpu')}compiled.\n")
    for one in everyone:
        start = perf_counter()
        timed(one)
        print(f"First request of {one.name}: {perf_counter() - start:.1f} s")
    rounds = [{one.name: timed(one) for one in everyone} for _ in range(arguments.rounds)]
    rows = []
    for one in everyone:
        summary = summarise(rounds, one.name, BASELINE)
        times = (cell(summary["seconds"][part], 1000) for part in ("language_model", "decoding_step"))
        rows.append([one.name, *times, cell(summary["speedup"]["decoding_step"])])
    print(f"\n{markdown_table(['', 'Prefill, ms', 'Decoding step, ms', f'Speed-up over {BASELINE}'], rows)}")


if __name__ == "__main__":
    main()
