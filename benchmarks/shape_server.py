"""Time the server on a LLaVA shape with random weights: unpruned and pruned, eager and compiled, by callers."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from io import BytesIO
from itertools import count
from statistics import median
from typing import Any

import numpy as np
import transformers
from local_servers import image_question, local_server
from PIL import Image
from server_throughput import measure
from toy_checkpoint import toy_processor

import leanvlm
from leanvlm.cli.options import positive_integer
from leanvlm.cli.terminal import markdown_table
from leanvlm.evaluation.shapes import SHAPES, Shape, random_model
from leanvlm.runtime.hardware import describe, pick_device, pick_dtype
from leanvlm.serving.app import open_server
from leanvlm.serving.settings import ServerSettings
from leanvlm.serving.sockets import bound_socket, listen

SIDES = {"unpruned": ("none", False), "pruned": ("sparsevlm", False), "pruned, compiled": ("sparsevlm", True)}
SEEDS = count()


def serve(arguments: Namespace) -> None:
    config: Any = SHAPES[arguments.shape].config()
    device, (method, compiles) = pick_device(arguments.device), SIDES[arguments.serve]
    processor = toy_processor(config.vision_config.image_size, config.vision_config.patch_size)
    config.image_token_index, processor.tokenizer.eos_token = processor.image_token_id, None
    model = random_model(config, device, pick_dtype(device, config.dtype))
    model.generation_config.eos_token_id = None
    own = transformers.CompileConfig(backend=arguments.backend, mode=None) if arguments.backend else True
    engine = leanvlm.Engine(model, {"method": method}, processor=processor, compile=compiles and own)
    settings = ServerSettings(arguments.shape, batch_size=max(arguments.callers), max_queue=2 * max(arguments.callers))
    with bound_socket(arguments.host, arguments.port) as listener, open_server(engine, settings) as server:
        listen(listener)
        server.run([listener])


def new_body(arguments: Namespace) -> dict[str, object]:
    """About an image that no cache holds."""
    colours = np.random.default_rng(next(SEEDS)).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(colours).resize((640, 480)).save(file := BytesIO(), "JPEG")
    messages = image_question(file.getvalue(), "jpeg", "What is in this image?")
    return {"model": arguments.shape, "messages": messages, "max_tokens": arguments.new_tokens, "temperature": 0}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if isinstance(shape, Shape)])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--callers", nargs="+", type=positive_integer, default=[1, 32])
    parser.add_argument("--rounds", type=positive_integer, default=3, help="requests of each caller")
    parser.add_argument("--new-tokens", type=positive_integer, default=32)
    parser.add_argument("--backend", help="of torch.compile")
    for name, kind in (("--serve", str), ("--host", str), ("--port", int)):
        parser.add_argument(name, type=kind, help=SUPPRESS)
    arguments, rows = parser.parse_args(), []
    if arguments.serve:
        serve(arguments)
        return
    for name in SIDES:
        with local_server([sys.executable, __file__, *sys.argv[1:], "--serve", name]) as client:
            for callers in arguments.callers:
                measure(client, [new_body(arguments) for _ in range(callers + 1)], callers)  # to warm up
                cell = measure(client, [new_body(arguments) for _ in range(callers * arguments.rounds)], callers)
                rates = (len(cell["latencies"]) / cell["seconds"], sum(cell["new_tokens"]) / cell["seconds"])
                rows.append([name, str(callers), *(f"{one:.2f}" for one in (*rates, median(cell["latencies"])))])
    print(f"{arguments.shape} with random weights; {describe(pick_device(arguments.device))}\n")
    print(markdown_table(["Server", "Callers", "Requests a second", "Tokens a second", "Median, s"], rows))


if __name__ == "__main__":
    main()
