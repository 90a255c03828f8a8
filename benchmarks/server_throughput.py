"""Requests a second and latency of `leanvlm serve`, beside `transformers serve` on the stock checkpoint.

One server runs at a time. Each gets the same images, and none of them twice, so that no cache helps.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from io import BytesIO
from itertools import accumulate
from math import ceil
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from typing import TypedDict

import httpx
import transformers
from local_servers import CHAT, image_question, local_server
from PIL import Image

from leanvlm.cli.options import DEFAULT_MODEL, positive_integer
from leanvlm.defaults import DEFAULT_QUESTION, DTYPE_NAMES
from leanvlm.runtime.hardware import describe, pick_device
from leanvlm.storage.files import digest_of
from leanvlm.storage.journal import Journal

STOCK = "transformers serve"
WARM_UP_SIZE = (512, 64)  # a strip has few tiles


class Cell(TypedDict):
    seconds: float
    latencies: list[float]
    new_tokens: list[int]


def server_commands(arguments: Namespace) -> dict[str, list[str]]:
    shared = ["--dtype", arguments.dtype, "--device", arguments.device]
    stock = [str(Path(sys.executable).with_name("transformers")), "serve", arguments.model, *shared]
    ours = [sys.executable, "-m", "leanvlm", "serve", "--model", arguments.model, *shared]
    int8 = {"leanvlm serve --quantize int8": [*ours, "--quantize", "int8"]} if arguments.device == "cpu" else {}
    return {STOCK: stock, "leanvlm serve": [*ours, "--quantize", "none"]} | int8


def body_for(content: bytes, arguments: Namespace) -> dict[str, object]:
    messages = image_question(content, str(Image.open(BytesIO(content)).format), arguments.question)
    return {"model": arguments.model, "messages": messages, "max_tokens": arguments.max_tokens, "temperature": 0}


def ask(client: httpx.Client, body: dict[str, object]) -> tuple[float, int]:
    """The seconds that it took, and the answer's tokens."""
    start, reply = perf_counter(), client.post(CHAT, json=body)
    if not reply.is_success:
        raise RuntimeError(f"The server answered with status {reply.status_code}: {reply.text!r:.500}")
    return perf_counter() - start, reply.json()["usage"]["completion_tokens"]


def measure(client: httpx.Client, bodies: Sequence[dict[str, object]], callers: int) -> Cell:
    """Each caller sends its next request when it has the answer to its last."""
    start = perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        latencies, tokens = zip(*pool.map(partial(ask, client), bodies), strict=True)
    return Cell(seconds=perf_counter() - start, latencies=[*latencies], new_tokens=[*tokens])


def measure_server(name: str, command: list[str], arguments: Namespace, journal: Journal) -> dict[int, Cell]:
    """It is started only if the journal lacks one of its cells."""
    with ExitStack() as stack:

        @cache
        def warm_client() -> httpx.Client:
            client = stack.enter_context(local_server(command))
            Image.linear_gradient("L").resize(WARM_UP_SIZE).convert("RGB").save(strip := BytesIO(), "PNG")
            ask(client, body_for(strip.getvalue(), arguments) | {"max_tokens": 2})
            return client

        def cell(images: Sequence[Path], callers: int) -> Cell:
            print(f"{name}: {len(images)} requests, {callers} at a time", file=sys.stderr, flush=True)
            return measure(warm_client(), [body_for(image.read_bytes(), arguments) for image in images], callers)

        plan = zip(arguments.callers, arguments.requests, accumulate(arguments.requests), strict=True)
        return {
            callers: journal.result(f"{name}, {callers}", partial(cell, arguments.images[end - count : end], callers))
            for callers, count, end in plan
        }


def print_table(results: dict[str, dict[int, Cell]]) -> None:
    print("| Server | Callers | Requests | Requests a second | Against stock | Median, s | p95, s | New tokens |")
    print("|---" * 8 + "|")
    for callers, stock in results[STOCK].items():
        for name, cell in ((name, cells[callers]) for name, cells in results.items()):
            times, count = sorted(cell["latencies"]), len(cell["latencies"])
            speed = f"{count / cell['seconds']:.3f} | {stock['seconds'] / cell['seconds']:.1f}x"
            latency = f"{median(times):.2f} | {times[ceil(0.95 * count) - 1]:.2f}"
            print(f"| `{name}` | {callers} | {count} | {speed} | {latency} | {mean(cell['new_tokens']):.1f} |")


def parse_arguments() -> Namespace:
    parser, default = ArgumentParser(description=__doc__), "default: %(default)s"
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE", help="at least one for each request")
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"a stock checkpoint; {default}")
    parser.add_argument("--callers", nargs="+", type=positive_integer, default=[1, 8], help=default)
    meaning = f"for each number of callers; {default}"
    parser.add_argument("--requests", nargs="+", type=positive_integer, default=[8, 16], help=meaning)
    parser.add_argument("--question", default=DEFAULT_QUESTION, help=default)
    parser.add_argument("--max-tokens", type=positive_integer, default=16, help=default)
    parser.add_argument("--device", default="cpu", help=default)
    parser.add_argument("--dtype", default="float32", choices=DTYPE_NAMES, help=default)
    parser.add_argument("--journal", type=Path, metavar="FILE", help="save each row here, and resume from it")
    arguments = parser.parse_args()
    counts = dict(zip(arguments.callers, arguments.requests, strict=False))
    if [*counts] != arguments.callers or [*counts.values()] != arguments.requests:
        parser.error("Give each number of --callers once, and one number of --requests for each.")
    if any(count < callers for callers, count in counts.items()):
        parser.error("Give at least as many --requests as --callers.")
    arguments.images = arguments.images[: sum(arguments.requests)]
    if len({*map(digest_of, arguments.images)}) < sum(arguments.requests):
        parser.error(f"Give {sum(arguments.requests)} different images, or fewer --requests.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    setting = f"{describe(pick_device(arguments.device))}; {arguments.dtype}; transformers {transformers.__version__}"
    setup = vars(arguments) | {"images": [*map(digest_of, arguments.images)], "journal": None, "setting": setting}
    journal, commands = Journal(arguments.journal, setup), server_commands(arguments)
    results = {name: measure_server(name, command, arguments, journal) for name, command in commands.items()}
    print(f"{arguments.model}; {setting}\n")
    print_table(results)


if __name__ == "__main__":
    main()
