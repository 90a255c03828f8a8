"""What `ask` and `show` share: putting one question to a model."""

import os
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from transformers import BatchFeature

from leanvlm.conversions.int8 import is_int8
from leanvlm.processors.chat_inputs import Dialogue, Media
from leanvlm.processors.media.image_reading import header_size, read_image

from ..engine import Engine, Reply
from ..evaluation.timing import TokenClock
from ..files import Json, read_text
from ..hardware import device_of, dtype_name
from ..preprocessing import Sources
from ..streaming import AnswerStreamer
from .loading_flags import chosen_engine, chosen_limits
from .terminal import emit


class Answered(NamedTuple):
    result: Json  # what `--json` prints
    engine: Engine
    media: Media
    inputs: BatchFeature
    reply: Reply


def chosen_draft(arguments: Namespace) -> str | None:
    return read_text(path) if (path := vars(arguments).get("draft")) else None


def printing_clock(engine: Engine, arguments: Namespace) -> TokenClock:
    """Without `--json`, it prints the answer as it comes."""
    printer = AnswerStreamer(engine.processor.tokenizer, partial(emit, end=""), "\n")
    return TokenClock(None if arguments.json else printer)


def result_of(engine: Engine, arguments: Namespace, reply: Reply, time_to_first_token: float) -> Json:
    return {
        **reply.to_dict(),
        "model": arguments.model,
        "device": str(device_of(engine.model)),
        "dtype": dtype_name(engine.model.dtype),
        "quantize": "int8" if is_int8(engine.model) else None,
        "pruning": engine.pruning.to_dict(),
        "time_to_first_token": time_to_first_token,
    }


def answer(
    paths: Sequence[str], arguments: Namespace, clips: Sequence[str] = (), videos: Sequence[str] = ()
) -> Answered:
    if os.path.isfile(arguments.question):  # noqa: PTH113 - Path.is_file raises on text too long for a file name
        raise ValueError(f"The last argument, {arguments.question}, is a file. Add a question after the images.")
    chosen_limits(arguments).check_count(len(paths) + len(clips) + len(videos))
    draft = chosen_draft(arguments)
    # Headers are checked before the model is downloaded. A URL or a pipe has to be read for that.
    images = [path if header_size(path) else read_image(path, allow_urls=arguments.allow_urls) for path in paths]
    engine = chosen_engine(arguments)
    media, start = engine.read(Sources(images, clips, videos)), perf_counter()
    inputs = engine.inputs([Dialogue(media, [arguments.question])])
    preparing, clock = perf_counter() - start, printing_clock(engine, arguments)
    engine.load()
    start = perf_counter()
    (reply,) = engine.generate(inputs, draft=draft, streamer=clock)
    result = result_of(engine, arguments, reply, preparing + clock.times[0] - start)
    return Answered(result, engine, media, inputs, reply)
