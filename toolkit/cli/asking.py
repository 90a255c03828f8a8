"""What `ask` and `show` share: putting one question to a model."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from PIL.Image import Image
from transformers import TextStreamer

from ..answering.answerer import Answerer, Reply, Sources
from ..conversions.loading import load_config, load_processor
from ..evaluation.timing import TokenClock
from ..hardware import device_of, dtype_name, to_model
from ..models.pruning.report import RowReport
from ..models.pruning.settings import PruningSettings
from ..processes import ALONE, Team
from ..processors.chat_inputs import Dialogue
from ..processors.image_reading import header_size, read_image
from ..processors.video_reading import FRAMES
from .limit_flags import chosen_limits
from .loading_flags import Loader, add_loading_flags, chosen_source
from .options import DEFAULT_MODEL, add_pruning_flags, chosen_settings, positive_integer
from .terminal import emit


class Answered(NamedTuple):
    result: dict[str, Any]  # what `--json` prints
    images: Sequence[Image]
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
    add_loading_flags(parser)
    add_pruning_flags(parser)


class AnswerPrinter(TextStreamer):
    """Prints the answer as it comes, without the space that many models start it with."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.started = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.started else text.lstrip()
        self.started = self.started or bool(text)
        emit(text, end="\n" * stream_end)


class Asking(NamedTuple):
    """What the flags ask for, checked. No weights are read until `load_model`."""

    arguments: Namespace
    answerer: Answerer
    settings: PruningSettings
    loader: Loader

    @classmethod
    def from_flags(cls, arguments: Namespace, team: Team = ALONE) -> "Asking":
        source = chosen_source(arguments)
        config = load_config(source)
        loader = Loader.from_flags(source, config, arguments, team)
        settings, frames = chosen_settings(config, arguments), getattr(arguments, "frames", FRAMES)
        options = arguments.max_new_tokens, chosen_limits(arguments), frames, arguments.allow_urls
        answerer = Answerer(config, load_processor(source), *options)
        return cls(arguments, answerer, settings, loader)

    def load_model(self) -> Any:
        return self.loader.load(self.settings)

    def clock(self) -> TokenClock:
        """Without `--json`, it prints the answer as it comes."""
        return TokenClock(None if self.arguments.json else AnswerPrinter(self.answerer.processor.tokenizer))

    def result(self, model: Any, reply: Reply, time_to_first_token: float) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            **reply.to_dict(),
            "model": self.arguments.model,
            "device": str(device_of(model)),
            "dtype": dtype_name(model.dtype),
            "pruning": self.settings.to_dict(),
            "time_to_first_token": time_to_first_token,
        }


def answer(
    paths: Sequence[str], arguments: Namespace, clip_paths: Sequence[str] = (), video_paths: Sequence[str] = ()
) -> Answered:
    """Without `--json`, the answer is printed as it comes."""
    if os.path.isfile(arguments.question):  # noqa: PTH113 - Path.is_file raises on text too long for a file name
        raise ValueError(f"The last argument, {arguments.question}, is a file. Add a question after the images.")
    chosen_limits(arguments).check_count(len(paths) + len(clip_paths) + len(video_paths))
    # Headers are checked before the model is downloaded. A URL or a pipe has to be read for that.
    images = [path if header_size(path) else read_image(path, allow_urls=arguments.allow_urls) for path in paths]
    asking = Asking.from_flags(arguments)
    media = asking.answerer.read(Sources(images, clip_paths, video_paths))
    start = perf_counter()
    inputs = asking.answerer.inputs([Dialogue(media, [arguments.question])])
    preparing = perf_counter() - start
    model, clock = asking.load_model(), asking.clock()
    start = perf_counter()
    (reply,) = asking.answerer.replies(model, to_model(inputs, model), streamer=clock)
    result = asking.result(model, reply, preparing + clock.times[0] - start)
    return Answered(result, media.images, model, asking.answerer.processor, inputs, asking.settings, reply.report)
