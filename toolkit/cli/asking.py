"""What `ask` and `show` share: putting one question to a model."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from leanvlm.models.kernels.int8 import is_int8
from leanvlm.processors.chat_message import Dialogue
from leanvlm.processors.media.image_reading import header_size, read_image
from leanvlm.utils.checks import InputError

from ..batch.request import Defaults
from ..batch.request_fields import read_schema
from ..batch.request_file import read_messages
from ..engine.completions import Completion
from ..engine.engine import Engine
from ..engine.messages import Sources, has_system, require_words, with_question
from ..engine.options import RequestOptions
from ..engine.replies import CUT_BY, Reply
from ..runtime.hardware import device_of, dtype_name
from ..storage.files import Json, read_text
from .loading_flags import advise_on, chosen_engine, chosen_limits
from .terminal import emit, say


class Answered(NamedTuple):
    result: Json  # what `--json` prints
    engine: Engine
    dialogue: Dialogue
    reply: Reply


def chosen_defaults(arguments: Namespace) -> Defaults:
    """What the flags say beside the question. `show` has none of them."""
    flags = vars(arguments)
    fields = {name: flags.get(name) for name in ("temperature", "top_p", "top_k", "seed", "stop", "reasoning_effort")}
    fields["draft"] = read_text(path) if (path := flags.get("draft")) else None
    fields["schema"] = None if flags.get("schema") is None else read_schema(flags["schema"], Path)
    stored = (
        read_messages(path, flags["image_folder"], arguments.model) if (path := flags.get("messages")) else Defaults()
    )
    if flags.get("system") and has_system(stored.history):
        raise InputError(f"{path} has a system prompt already. Leave out --system, or that one.")
    if stored.options.pruning is not None:
        raise InputError(f"{path} sets the pruning. Give that as --pruning, or the file as --batch.")
    if stored.options.max_new_tokens is not None:  # otherwise the flag is the engine's limit
        fields["max_new_tokens"] = arguments.max_new_tokens
    return Defaults(flags.get("system"), stored.history, RequestOptions.read(fields, stored.options))


def printed(
    complete: Callable[[Completion], Reply], engine: Engine, options: RequestOptions, arguments: Namespace
) -> tuple[Reply, float]:
    """Also gives the seconds to the first token, without the loading. Without `--json`, text is printed as it comes."""
    completion = Completion(options, None if arguments.json else partial(emit, end=""))
    start = perf_counter() - engine.loader.seconds
    reply = complete(completion)
    if not arguments.json:
        emit("")
    return reply, (completion.first_token_time or perf_counter()) - engine.loader.seconds - start


def result_of(engine: Engine, arguments: Namespace, reply: Reply, time_to_first_token: float) -> Json:
    return {
        **reply.to_dict(),
        "model": arguments.model,
        "device": str(device_of(engine.model)),
        "dtype": dtype_name(engine.model.dtype),
        "quantize": "int8" if is_int8(engine.runtime_for(engine.pruning).model) else None,
        "pruning": engine.pruning.to_dict(),
        "time_to_first_token": time_to_first_token,
    }


def require_question(word: str) -> None:
    """A folder's bare name may also be a word that is asked."""
    if os.path.isfile(word) or (os.sep in word and os.path.isdir(word)):  # noqa: PTH112, PTH113 - Path may raise
        raise InputError(f"The last argument, {word}, is a file or folder. Add a question after the images.")


def answer(
    paths: Sequence[str], arguments: Namespace, clips: Sequence[str] = (), videos: Sequence[str] = ()
) -> Answered:
    require_question(arguments.question)
    chosen_limits(arguments).check_count(len(paths) + len(clips) + len(videos))
    defaults = chosen_defaults(arguments)
    # Headers are checked before the model is downloaded. A URL or a pipe has to be read for that.
    images = [path if header_size(path) else read_image(path, allow_urls=arguments.allow_urls) for path in paths]
    media, dialogue = Sources(images, clips, videos).as_parts(), defaults.opening
    if media or arguments.question or not defaults.history:  # `--messages` alone is answered as it is
        dialogue = with_question(dialogue, media, arguments.question)
    require_words(dialogue)
    engine = chosen_engine(arguments)
    engine.feature_cache.max_bytes = 0  # no further question comes
    dialogue = engine.read_media(engine.checked(dialogue, defaults.options))
    reply, seconds = printed(lambda one: engine.complete([dialogue], [one])[0], engine, defaults.options, arguments)
    return Answered(result_of(engine, arguments, reply, seconds), engine, dialogue, reply)


def report(engine: Engine, result: Json, arguments: Namespace) -> None:
    if arguments.json:
        emit(json.dumps(result))
    say(
        "{tokens_kept} of {visual_tokens} visual tokens kept to the last layer, {keep:.0%} on average; "
        "the tower ran on {tower_keep:.0%} of the patches; "
        "first token after {time_to_first_token:.2f} s ({device}, {precision})".format(
            **result, precision=result["quantize"] or result["dtype"]
        )
    )
    advise_on(engine)
    if "audio_tokens" in result:
        say("{audio_tokens} audio tokens, {audio_keep:.0%} kept on average".format(**result))
    if result["finish_reason"] == "length":
        advice = CUT_BY.get(result.get("stop_reason", ""), "Raise --max-new-tokens for the rest.")
        say(f"warning: The answer was cut at {result['new_tokens']} tokens. {advice}")
