"""`leanvlm mix`: explaining or continuing a prompt array."""

import json
from argparse import Namespace
from collections.abc import Sequence

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from leanvlm.generation.distributions import Merger
from leanvlm.generation.expansion import PromptArray, expand
from leanvlm.generation.generator import PromptArrayGenerator
from leanvlm.generation.image_operands import check_names
from leanvlm.generation.lexing import PromptError
from leanvlm.generation.sampling import logits_processors
from leanvlm.utils.checks import InputError

from ..storage.files import Json
from .loading_flags import chosen_loader, chosen_source, pruning_choice
from .mix_loading import load_for_mixing
from .options import MISTAKE
from .terminal import emit, say

SAMPLING = ("temperature", "top_k", "top_p")


def run(arguments: Namespace) -> int:
    files = bindings("--image", arguments.image)
    check_names(files)
    try:  # without --image, a placeholder is a mistake, unless the prompt is only explained
        names = files or (None if arguments.explain else ())
        array = expand(arguments.prompt, names, max_variants=arguments.max_variants, max_depth=arguments.max_depth)
    except PromptError as error:
        say(*f"leanvlm mix: error: {_in_flags(error)}".split("\n"))  # on several lines, for the caret
        return MISTAKE
    if arguments.explain:
        emit(json.dumps(_explained(array)) if arguments.json else array)
    else:
        _continue(array, files, arguments)
    return 0


def bindings(flag: str, pairs: Sequence[str] | None) -> dict[str, str]:
    bound: dict[str, str] = {}
    for pair in pairs or ():
        name, _, value = pair.partition("=")
        if not name or not value:
            raise InputError(f"{flag} takes NAME=FILE, where the prompt has <image:NAME>; got {pair!r}.")
        if name in bound:
            raise InputError(f"{flag} names {name!r} twice. Give each name once.")
        bound[name] = value
    return bound


def _in_flags(error: PromptError) -> str:
    remedy = error.remedy.replace("max_variants", "--max-variants").replace("max_depth", "--max-depth")
    return str(error).removesuffix(error.remedy) + remedy.replace("Bind it", "Bind it with --image NAME=FILE")


def _explained(array: PromptArray) -> Json:
    return {"variants": array.texts, "formula": array.formula}


def _continue(array: PromptArray, files: dict[str, str], arguments: Namespace) -> None:
    options = _checked_options(arguments)
    budgets = bindings("--image-pruning", arguments.image_pruning)
    if unbound := budgets.keys() - files.keys():
        raise InputError(f"--image-pruning names {min(unbound)!r}, which is no image. Bind it with --image.")
    source, loader, choice = chosen_source(arguments), chosen_loader(arguments), pruning_choice(arguments)
    model, processor, images = load_for_mixing(source, loader, choice, array, files, budgets, arguments.allow_urls)
    generator = PromptArrayGenerator(model, processor)
    streams = not arguments.json and arguments.sequences == 1
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    printer = ContinuationPrinter(generator.tokenizer, generator.special.eos) if streams else None
    texts = generator(arguments.prompt, images=images, streamer=printer, **options)
    if arguments.json:
        emit(json.dumps({"texts": texts, **_explained(array), "model": arguments.model}))
    elif not streams:
        emit("\n".join(f"{number}: {text!r}" for number, text in enumerate(texts)))


def _checked_options(arguments: Namespace) -> Json:
    """The generator's arguments. What can be checked without a model is checked before one is loaded."""
    if arguments.think and not arguments.chat:
        raise InputError("--think needs --chat. Give both, or neither.")
    if arguments.seed is not None and arguments.seed >= 2**64:
        raise InputError(f"--seed must be below 2**64; got {arguments.seed}.")
    sampling = {name: getattr(arguments, name) for name in SAMPLING}
    do_sample = arguments.temperature != 0 and (arguments.sample or any(one is not None for one in sampling.values()))
    sampling |= {"do_sample": do_sample, "repetition_penalty": arguments.repetition_penalty}
    merging = {"overlap_factor": arguments.overlap_factor, "plausibility": arguments.plausibility}
    logits_processors(**sampling, banned=None)
    Merger((), **merging)
    return {
        **sampling,
        **merging,
        "chat_mode": arguments.chat,
        "chat_mode_think_first": arguments.think,
        "chat_mode_max_thought_length": arguments.max_thought_tokens,
        "chat_mode_answer_marker": arguments.answer_marker,
        "num_return_sequences": arguments.sequences,
        "max_length": arguments.max_new_tokens,
        "bad_words": arguments.bad_word,
        "max_variants": arguments.max_variants,
        "max_depth": arguments.max_depth,
    }


class ContinuationPrinter(TextStreamer):
    """Prints what the generator returns: no EOS, even if that is an ordinary token, and nothing for a refused call."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: tuple[int, ...]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.ends, self.started = ends, False

    def put(self, value: torch.Tensor) -> None:
        self.started = self.started or value.numel() > 0
        if value.numel() and int(value) not in self.ends:
            super().put(value)

    def end(self) -> None:
        if self.started:
            super().end()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        emit(text, end="\n" * stream_end)
