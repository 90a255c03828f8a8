"""How much sooner a second question about an image is answered than the first, from the file to the finished answer."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from statistics import median

from interleaving import ratio, seconds

import leanvlm
from leanvlm.defaults import QUANTIZATIONS
from leanvlm.runtime.hardware import describe, device_of, dtype_name

QUESTIONS = ("What does this picture show?", "Which colour stands out most?")


def messages(image: Path, question: str) -> list[dict[str, object]]:
    return [{"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": question}]}]


def both_times(engine: leanvlm.Engine, image: Path, questions: tuple[str, ...]) -> list[float]:
    engine.feature_cache.clear()
    return [seconds(partial(engine.answer, messages(image, question))) for question in questions]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    plain = leanvlm.Engine(arguments.model)
    shared = {"processor": plain.processor, "max_new_tokens": arguments.max_new_tokens}
    print(f"{describe(device_of(plain.model))}; {dtype_name(plain.dtype)}\n")
    print("| `quantize` | First question, s | Second question, s | Ratio |\n|---|---|---|---|")
    for quantize in QUANTIZATIONS:
        engine = leanvlm.Engine(plain.model, quantize=quantize, **shared)
        both_times(engine, arguments.images[0], QUESTIONS)  # to warm up
        rounds = [  # the questions take turns to come first, since their answers differ in length
            both_times(engine, image, QUESTIONS[:: -1 if turn % 2 else 1])
            for turn, image in enumerate(arguments.images)
        ]
        first, second = map(list, zip(*rounds, strict=True))
        print(
            f"| {quantize} | {median(first):.2f} | {median(second):.2f} | {ratio(first, second, unit='x')} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
