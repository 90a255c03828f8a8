"""Milliseconds for a decoding step after one page, by the rows of the batch, and beside llama.cpp's for one row."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import sleep

import torch
from interleaving import seconds
from second_question import messages

import leanvlm
from leanvlm.cli.terminal import markdown_table
from leanvlm.defaults import QUANTIZATIONS
from leanvlm.engine.exact_decoder import TORCH_STEPS
from leanvlm.runtime.hardware import describe, pick_device

STEPS, ROUNDS = 12, 5  # an answer that is this short gets no drafts
Round = Callable[[], list[float]]


def own_steps(engine: leanvlm.Engine, page: Path, rows: int) -> list[float]:
    """Only those that all rows take. In half precision without int8, they are torch's."""
    dialogue = engine.dialogue(messages(page, "Convert this page to docling."))
    for _ in range(rows):
        engine.add_request(dialogue, leanvlm.Completion(leanvlm.RequestOptions(rows + STEPS + 2)), rows)
    while engine.scheduler.waiting:
        engine.step()
    times = [seconds(engine.step) for _ in range(STEPS)]
    while engine.step():
        pass
    return times


def llama_cpp_steps(file: str, prompt_tokens: int) -> Round:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    peer = Llama(file, n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    peer.eval([*range(100, 100 + prompt_tokens)])
    return lambda: [seconds(partial(peer.eval, [500])) for _ in range(STEPS)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--gguf", help="the language model's file for llama.cpp")
    arguments = parser.parse_args()
    engines = {kind: leanvlm.Engine(arguments.model, quantize=kind) for kind in QUANTIZATIONS}
    asked = messages(arguments.page, "Convert this page to docling.")
    for engine in engines.values():  # long enough to build the graphs
        tokens = engine.answer(asked, max_new_tokens=TORCH_STEPS + STEPS).prompt_tokens
    sides: dict[str, Round] = {
        f"quantize {kind}, batch of {rows}": partial(own_steps, engine, arguments.page, rows)
        for kind, engine in engines.items()
        for rows in (1, 8)
    }
    if arguments.gguf:
        sides["llama.cpp, batch of 1"] = llama_cpp_steps(arguments.gguf, tokens)
    times = {name: list[float]() for name in sides}
    for _ in range(ROUNDS):
        for name, side in sides.items():
            sleep(0.2)  # the last one's threads spin for a while
            times[name].append(1000 * median(side()))
    rows = [[name, f"{median(own):.1f} ({min(own):.1f}-{max(own):.1f})"] for name, own in times.items()]
    print(f"{describe(pick_device())}; after {tokens} tokens", markdown_table(["", "Step, ms"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
