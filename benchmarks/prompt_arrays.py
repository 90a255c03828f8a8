"""Prompt arrays beside a plain batched loop over a stock model: first token, outputs, and the cost of merging."""

from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from interleaving import interleaved, ratio
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import leanvlm
from leanvlm import PromptArrayGenerator
from leanvlm.cli.options import DEFAULT_MODEL
from leanvlm.generation.distributions import Merger
from leanvlm.generation.model_facts import CausalLM
from leanvlm.generation.variant_reader import VariantReader
from leanvlm.processors.chat_inputs import chat_inputs
from leanvlm.runtime.hardware import DTYPES, describe, pick_device, synchronize

TEXT_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STORY = "The ferry left before dawn, and by noon the village had run out of bread, lamp oil and patience. "
ENDINGS = " Then the {baker|old harbour master} told {everyone&the children} a {true~very long} story about"
QUESTIONS = "{Describe|Tell me about} the {house&little building} in {one sentence~great detail}."
FORMULAS = ("a~b", "{a|b}{c&d}{e~f}", "a|b|c|d|e|f|g|h")
PREFIX, COMPARED_TOKENS = 500, 16


class Pair(NamedTuple):
    """The two ways to generate. `plain` takes the number of new tokens, and `ours` the generator's options."""

    name: str
    plain: Callable[[int], list[int]]
    ours: Callable[..., list[str] | Tensor]
    encoders: tuple[nn.Module, ...] = ()

    def our_loop(self, steps: int) -> list[int]:
        return [*map(int, self.ours(max_length=steps, output_token_ids=True)[0])]


def plain_loop(model: CausalLM, prepare: Callable[[], Mapping[str, Tensor]], merge: Merger, steps: int) -> list[int]:
    """Every variant in full, as one left-padded batch with a cache."""
    inputs = {name: value.to(model.device) for name, value in prepare().items()}
    mask, cache, answer = inputs.pop("attention_mask"), None, []
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs["input_ids"].shape[1] :]
        outputs = model(**inputs, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1)
        token = merge(outputs.logits).argmax(-1)
        answer.append(int(token))
        inputs, cache = {"input_ids": token.expand(len(mask), 1)}, outputs.cache
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    return answer


def text_generator(name: str, dtype: torch.dtype) -> PromptArrayGenerator:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=pick_device())
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return PromptArrayGenerator(model, tokenizer, eos_token_id=[])


def story(generator: PromptArrayGenerator, tokens: int) -> str:
    return leanvlm.escape(str(generator.tokenizer.decode(generator.tokenizer.encode(STORY * 30)[:tokens])))


def text_pair(name: str, dtype: torch.dtype) -> Pair:
    generator = text_generator(name, dtype)
    tokenizer, prompt = generator.tokenizer, story(generator, PREFIX) + ENDINGS
    array = leanvlm.expand(prompt)
    texts = [tokenizer.bos_token + text for text in array.texts]
    prepare = partial(tokenizer.__call__, texts, padding=True, return_tensors="pt")
    plain = partial(plain_loop, generator.model, prepare, Merger(array.operations))
    return Pair(name, plain, partial(generator, prompt))


def image_pair(name: str, dtype: torch.dtype, edge: int) -> Pair:
    """Nothing is pruned, so that only the shared work counts."""
    stock = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map=pick_device())
    model = leanvlm.load(name, {"method": "none"}, dtype=dtype, device_map=pick_device())
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": edge})
    image, array = leanvlm.read_image(str(files("leanvlm") / "sample.png")), leanvlm.expand(QUESTIONS)
    prepare = partial(chat_inputs, processor, [([image], text) for text in array.texts])
    generator = PromptArrayGenerator(model, processor, eos_token_id=[])
    return Pair(
        f"{name} at {edge} pixels",
        partial(plain_loop, stock, prepare, Merger(array.operations)),
        partial(generator, f"<image:a>{QUESTIONS}", chat_mode=True, images={"a": image}),
        (stock.model.vision_model, model.model.vision_model),
    )


def time_first_token(pair: Pair, rounds: int) -> None:
    plain, ours = interleaved(partial(pair.plain, 1), partial(pair.our_loop, 1), rounds=rounds)
    times = f"{median(plain):.2f} s plain, {median(ours):.2f} s ours"
    print(f"{pair.name}: first token after {times}: {ratio(plain, ours, unit='x')}")


def compare_outputs(pair: Pair) -> None:
    tiles: list[int] = []
    for encoder in pair.encoders:
        encoder.register_forward_hook(lambda _, __, output: tiles.append(len(output.last_hidden_state)))
    plain, ours = pair.plain(COMPARED_TOKENS), pair.our_loop(COMPARED_TOKENS)
    same = sum(one == other for one, other in zip(plain, ours, strict=True))
    print(f"{pair.name}: {same} of {len(plain)} tokens equal" + f"; tiles in each tower call: {tiles}" * bool(tiles))


def time_merging(name: str, dtype: torch.dtype, steps: int) -> None:
    """After the long prefix, and without one, where a decode step is at its shortest."""
    generator = text_generator(name, dtype)

    def finished(call: Callable[[Tensor], Tensor], argument: Tensor) -> None:
        call(argument)
        synchronize(argument.device)

    for prefix, formula in product((PREFIX, 0), FORMULAS):
        array = leanvlm.expand(f"{story(generator, prefix)} {{{formula}}}")
        reader = VariantReader(generator.model, generator.rows(array), 1, generator.special.pad, use_cache=True)
        logits = reader.start()
        decode, merging = partial(finished, reader.step, logits[0].argmax(-1)), Merger(array.operations)
        times = interleaved(decode, partial(finished, merging, logits), rounds=steps)
        step, merge = (1000 * median(own) for own in times)
        print(f"{name}, prefix {prefix}, {formula}: step {step:.1f} ms, merging {merge:.2f} ms: {merge / step:.1%}")


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "image", "merging"])
    parser.add_argument("--outputs", action="store_true", help="compare the tokens instead of timing")
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--edge", type=int, default=512, help="the processor's longest edge, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    dtype = DTYPES[arguments.dtype]
    print(f"{describe(pick_device())}; {arguments.dtype}")
    for name in [DEFAULT_MODEL] if arguments.part == "image" else TEXT_MODELS:
        if arguments.part == "merging":
            time_merging(name, dtype, 10 * arguments.rounds)
            continue
        pair = text_pair(name, dtype) if arguments.part == "text" else image_pair(name, dtype, arguments.edge)
        if arguments.outputs:
            compare_outputs(pair)
        else:
            time_first_token(pair, arguments.rounds)


if __name__ == "__main__":
    main()
