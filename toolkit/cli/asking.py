"""What `ask` and `show` share: putting one question to a model."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

from transformers import BatchFeature

from leanvlm.conversions.int8 import is_int8
from leanvlm.processors.chat_inputs import Dialogue, Media
from leanvlm.processors.media.image_reading import header_size, read_image

from ..engine import Engine, Reply
from ..evaluation.timing import TokenClock
from ..files import Json, read_text
from ..hardware import device_of, dtype_name
from ..preprocessing import Sources
from .loading_flags import chosen_engine, chosen_limits
from .terminal import emit

Result = TypeVar("Result")


class Answered(NamedTuple):
    result: Json  # what `--json` prints
    engine: Engine
    media: Media
    inputs: BatchFeature
    reply: Reply


def chosen_draft(arguments: Namespace) -> str | None:
    return read_text(path) if (path := vars(arguments).get("draft")) else None


def printed(generate: Callable[..., Result], arguments: Namespace) -> tuple[Result, float]:
    """What `generate` returns, and the seconds to its first token. Without `--json`, text is printed as it comes."""
    start, clock = perf_counter(), TokenClock()
    result = generate(streamer=clock, on_text=None if arguments.json else partial(emit, end=""))
    if not arguments.json:
        emit("")
    return result, clock.times[0] - start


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
    preparing = perf_counter() - start
    engine.load()
    (reply,), seconds = printed(partial(engine.generate, inputs, draft=draft), arguments)
    result = result_of(engine, arguments, reply, preparing + seconds)
    return Answered(result, engine, media, inputs, reply)
