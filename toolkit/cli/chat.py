"""`leanvlm ask --chat`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from io import TextIOWrapper
from itertools import chain
from pathlib import Path

from leanvlm.processors.media.image_reading import ImageSource
from leanvlm.utils.checks import InputError

from ..batch.documents import find_documents, names_documents, read_pages
from ..batch.request import Defaults
from ..engine.chat import Chat
from ..engine.engine import Engine
from ..engine.messages import Sources, with_question
from ..runtime.hardware import cause_of, is_out_of_memory
from .asking import chosen_defaults, printed, report, result_of
from .loading_flags import chosen_engine, chosen_limits
from .options import SOME_FAILED
from .terminal import emit, say

FORGET = "/new"


def chat(words: Sequence[str], arguments: Namespace) -> int:
    """A question that is refused does not end the chat."""
    defaults, sources = chosen_defaults(arguments), Sources(_images(words, arguments), arguments.audio, arguments.video)
    engine, status = chosen_engine(arguments), 0
    talk, first = _opened(engine, defaults, sources, arguments.question)
    for question in filter(None, chain([first], _typed_lines())):
        if question == FORGET:
            talk.forget()
            continue
        try:
            reply, seconds = printed(partial(talk.complete, question), engine, defaults.options, arguments)
        except Exception as error:
            if not isinstance(error, InputError) and not is_out_of_memory(error):
                raise
            cause = cause_of(error)
            if arguments.json:
                emit(json.dumps({"error": cause}))
            say(f"refused: {cause}" + f" {FORGET} forgets the earlier questions." * ("--max-prompt" in cause))
            status = SOME_FAILED
        else:
            report(engine, result_of(engine, arguments, reply, seconds), arguments)
    return status


def _images(words: Sequence[str], arguments: Namespace) -> Sequence[ImageSource]:
    """A chat about documents sees all their chosen pages."""
    if not words or not (arguments.pages or names_documents(words)):
        return words
    documents = find_documents(words, arguments.pages, ())
    if fault := next(filter(None, (one.error for one in documents)), None):
        raise InputError(fault)
    chosen_limits(arguments).check_count(sum(len(one.pages) for one in documents))
    images = list[ImageSource]()
    for one in documents:
        images += read_pages(Path(one.source), one.pages)[0] if one.is_paged else [one.source]
    return images


def _opened(engine: Engine, defaults: Defaults, sources: Sources, question: str) -> tuple[Chat, str]:
    """The chat and its first question, which may be the last words of `--messages`."""
    dialogue = defaults.opening
    if not dialogue or dialogue[-1].role != "user" or question or any(sources):
        dialogue = with_question(dialogue, sources.as_parts(), "?")
    elif isinstance(last := dialogue[-1].parts[-1], str):
        question = last
    else:
        dialogue = with_question(dialogue[:-1], dialogue[-1].parts, "?")
    engine.checked(dialogue)
    *opening, first = engine.read_media(dialogue)
    engine.inputs([[*opening, first]])  # media that no question could fit with
    return Chat(engine.model, engine, first.parts[:-1], opening), question


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a line in another encoding is refused alone
    if not sys.stdin.isatty():
        yield from (line.lstrip("\ufeff").strip() for line in sys.stdin)
        return
    say(f"Type a question. {FORGET} forgets the earlier ones, and Ctrl-D ends the chat.")
    while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
        yield line.strip()
