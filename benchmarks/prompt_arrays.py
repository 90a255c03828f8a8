"""Prompt arrays beside a plain batched loop over a stock model: first token, outputs, and the cost of merging."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import torch
from interleaving import interleaved
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import leanvlm
from leanvlm.cli.options import DEFAULT_MODEL
from leanvlm.generation.distributions import Merger
from leanvlm.generation.variant_reader import VariantReader
from leanvlm.hardware import DTYPES, describe, pick_device, synchronize
from leanvlm.processors.chat_inputs import chat_inputs

TEXT_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STORY = "The ferry left before dawn, and by noon the village had run out of bread, lamp oil and patience. "
ENDINGS = " Then the {baker|old harbour master} told {everyone&the children} a {true~very long} story about"
QUESTIONS = "{Describe|Tell me about} the {house&little building} in {one sentence~great detail}."
FORMULAS = ("a~b", "{a|b}{c&d}{e~f}", "a|b|c|d|e|f|g|h")
PREFIX, COMPARED_TOKENS = 500, 16


class Pair(NamedTuple):
    """Each loop takes the number of tokens to make."""

    name: str
    plain: Callable[[int], list[int]]
    ours: Callable[[int], list[int]]
    towers: tuple[Any, ...] = ()


def plain_loop(model: Any, prepare: Callable[[], Any], merge: Merger, steps: int) -> list[int]:
    """Every variant in full, as one left-padded batch with a cache."""
    inputs = dict(prepare().to(model.device))
    mask, cache, answer = inputs.pop("attention_mask"), None, []
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs["input_ids"].shape[1] :]
        outputs = model(**inputs, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1)
        token = merge(outputs.logits).argmax(-1)
        answer.append(int(token))
        inputs, cache = {"input_ids": token.expand(len(mask), 1)}, outputs.cache
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    return answer


def our_loop(generator: Any, prompt: str, steps: int, **options: Any) -> list[int]:
    return generator(prompt, max_length=steps, output_token_ids=True, **options)[0].tolist()


def text_generator(name: str, loading: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, **loading)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return leanvlm.PromptArrayGenerator(model, tokenizer, eos_token_id=[])


def story(tokenizer: Any, tokens: int) -> str:
    return leanvlm.escape(tokenizer.decode(tokenizer.encode(STORY * 30)[:tokens]))


def text_pair(name: str, loading: dict[str, Any]) -> Pair:
    generator = text_generator(name, loading)
    tokenizer = generator.tokenizer
    prompt = story(tokenizer, PREFIX) + ENDINGS
    array = leanvlm.expand(prompt)
    prepare = partial(
        tokenizer, [tokenizer.bos_token + text for text in array.texts], padding=True, return_tensors="pt"
    )
    plain = partial(plain_loop, generator.model, prepare, Merger(array.operations))
    return Pair(name, plain, partial(our_loop, generator, prompt))


def image_pair(edge: int, loading: dict[str, Any]) -> Pair:
    """Nothing is pruned, so that only the shared work counts."""
    stock = AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, **loading)
    model = leanvlm.load(DEFAULT_MODEL, {"method": "none"}, **loading)
    processor = AutoProcessor.from_pretrained(DEFAULT_MODEL, size={"longest_edge": edge})
    image, array = leanvlm.read_image(str(files("leanvlm") / "sample.png")), leanvlm.expand(QUESTIONS)
    prepare = partial(chat_inputs, processor, [([image], text) for text in array.texts])
    generator = leanvlm.PromptArrayGenerator(model, processor, eos_token_id=[])
    return Pair(
        f"{DEFAULT_MODEL} at {edge} pixels",
        partial(plain_loop, stock, prepare, Merger(array.operations)),
        partial(our_loop, generator, f"<image:a>{QUESTIONS}", chat_mode=True, images={"a": image}),
        (stock.model.vision_model, model.model.vision_model),
    )


def time_first_token(pair: Pair, rounds: int) -> None:
    plain, ours = interleaved([partial(pair.plain, 1), partial(pair.ours, 1)], rounds)
    ratios = sorted(theirs / own for own, theirs in zip(ours, plain, strict=True))
    print(
        f"{pair.name}: first token after {median(plain):.2f} s plain, {median(ours):.2f} s ours: "
        f"{median(ratios):.1f}x ({ratios[0]:.1f}-{ratios[-1]:.1f})"
    )


def compare_outputs(pair: Pair) -> None:
    tiles: list[int] = []
    for tower in pair.towers:
        tower.register_forward_hook(lambda _, __, output: tiles.append(len(output.last_hidden_state)))
    plain, ours = pair.plain(COMPARED_TOKENS), pair.ours(COMPARED_TOKENS)
    same = sum(one == other for one, other in zip(plain, ours, strict=True))
    print(f"{pair.name}: {same} of {len(plain)} tokens equal" + f"; tiles in each tower call: {tiles}" * bool(tiles))


def time_merging(name: str, loading: dict[str, Any], steps: int) -> None:
    """After the long prefix, and without one, where the model's step is at its shortest."""
    generator = text_generator(name, loading)

    def finished(call: Callable[[Tensor], Tensor], argument: Tensor) -> None:
        call(argument)
        synchronize(argument.device)

    for prefix, formula in product((PREFIX, 0), FORMULAS):
        array = leanvlm.expand(f"{story(generator.tokenizer, prefix)} {{{formula}}}")
        reader = VariantReader(generator.model, generator.rows(array), 1, generator.special.pad, use_cache=True)
        logits = reader.start()
        calls: list[Callable[[], Any]] = [
            partial(finished, reader.step, logits[0].argmax(-1)),
            partial(finished, Merger(array.operations), logits),
        ]
        step, merge = (1000 * median(times) for times in interleaved(calls, steps))
        print(f"{name}, prefix {prefix}, {formula}: step {step:.1f} ms, merging {merge:.2f} ms: {merge / step:.1%}")


@torch.no_grad()
def run(arguments: Namespace) -> None:
    device = pick_device("auto")
    loading = {"dtype": DTYPES[arguments.dtype], "device_map": device}
    print(f"{describe(device)}; {arguments.dtype}")
    if arguments.part == "merging":
        for name in TEXT_MODELS:
            time_merging(name, loading, 10 * arguments.rounds)
        return
    is_text = arguments.part == "text"
    for pair in (
        [text_pair(name, loading) for name in TEXT_MODELS] if is_text else [image_pair(arguments.edge, loading)]
    ):
        if arguments.outputs:
            compare_outputs(pair)
        else:
            time_first_token(pair, arguments.rounds)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "image", "merging"])
    parser.add_argument("--outputs", action="store_true", help="compare the tokens instead of timing")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--edge", type=int, default=512, help="the processor's longest edge, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    run(parser.parse_args())
