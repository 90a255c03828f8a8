"""What `ask` and `show` share: putting one question to a model."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from PIL.Image import Image
from transformers import TextStreamer

from ..conversions.loading import load, load_config, load_processor
from ..evaluation.timing import TokenClock
from ..hardware import pick_device, pick_dtype
from ..models.pruning.report import RowReport
from ..models.pruning.settings import PruningSettings
from ..processors.chat_inputs import chat_inputs
from ..processors.image_reading import read_image
from .options import DEFAULT_MODEL, add_hardware_flags, add_pruning_flags, chosen_settings, positive_integer


class Answered(NamedTuple):
    result: dict[str, Any]  # what `--json` prints
    images: list[Image]
    model: Any
    processor: Any
    inputs: Any
    settings: PruningSettings
    report: RowReport


def add_asking_flags(parser: ArgumentParser, needs_question: bool = True) -> None:
    parser.add_argument("question", metavar="QUESTION", help="in quotes").required = needs_question
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    parser.add_argument(
        "--max-new-tokens", type=positive_integer, default=256, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming")
    parser.add_argument("--allow-urls", action="store_true", help="fetch media that are http or https addresses")
    add_hardware_flags(parser)
    add_pruning_flags(parser)


class AnswerPrinter(TextStreamer):
    """Prints the answer as it comes, without the space that many models start it with."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.started = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.started else text.lstrip()
        self.started = self.started or bool(text)
        super().on_finalized_text(text, stream_end)


def answer(paths: Sequence[str], arguments: Namespace, clip_paths: Sequence[str] = ()) -> Answered:
    """Without `--json`, the answer is printed as it comes."""
    if os.path.isfile(arguments.question):  # noqa: PTH113 - Path.is_file raises on text too long for a file name
        raise ValueError(f"The last argument, {arguments.question}, is a file. Add a question after the images.")
    images = [read_image(path, allow_urls=arguments.allow_urls) for path in paths]
    device = pick_device(arguments.device)
    config = load_config(arguments.model)
    settings = chosen_settings(config, arguments)
    if clip_paths and not config.hears:
        raise ValueError(
            f"{arguments.model} takes no audio. Leave out --audio, or give a converted Megrez-O as --model."
        )
    processor = load_processor(arguments.model)
    start = perf_counter()
    inputs = chat_inputs(processor, [(images, arguments.question)], clip_paths, allow_urls=arguments.allow_urls)
    preparing = perf_counter() - start
    prompt_length, context = inputs["input_ids"].shape[1], config.text_config.max_position_embeddings
    if prompt_length >= context:
        raise ValueError(
            f"The prompt has {prompt_length} tokens, and the model reads {context}. Give fewer images, clips or words."
        )

    model = load(arguments.model, settings, dtype=pick_dtype(device, config.dtype, arguments.dtype), device_map=device)
    clock = TokenClock(None if arguments.json else AnswerPrinter(processor.tokenizer))
    start = perf_counter()
    outputs = model.generate(
        **inputs.to(model.device, model.dtype),
        max_new_tokens=arguments.max_new_tokens,
        do_sample=False,
        num_beams=1,
        streamer=clock,
        output_pruning=True,
    )
    report = outputs.pruning[0]
    result = {
        "answer": processor.decode(outputs.sequences[0, prompt_length:], skip_special_tokens=True).strip(),
        "model": arguments.model,
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "pruning": settings.to_dict(),
        "visual_tokens": len(report.visual),
        "tokens_kept": report.tokens_per_layer[-1],
        "keep": report.keep,
        "tower_keep": report.tower_keep,
        "new_tokens": len(clock.times),
        "time_to_first_token": preparing + clock.times[0] - start,
    }
    if report.audio is not None:
        result |= {"audio_tokens": len(report.audio.visual), "audio_keep": report.audio.keep}
    return Answered(result, images, model, processor, inputs, settings, report)
