"""`leanvlm ask`: one question, a file of requests, or a chat."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from itertools import chain

from PIL import Image

from leanvlm.processors.chat_inputs import Dialogue

from ..answering.answerer import Chat
from ..answering.batching import answer_file
from ..answering.request_file import read_requests
from ..engine import BATCH_SIZE
from ..files import Json, require_apart
from ..hardware import cause_of, is_device_fault
from ..preprocessing import Sources
from ..processes import ProcessGroup, process_group
from . import terminal
from .asking import answer, chosen_draft, printed, result_of
from .loading_flags import chosen_engine, pruning_choice
from .options import SOME_FAILED
from .terminal import emit, one_line, say

FORGET = "/new"


def run(arguments: Namespace) -> int:
    words = [*(arguments.images or ()), *(() if arguments.question is None else [arguments.question])]
    if arguments.batch and (words or arguments.audio or arguments.video):
        raise ValueError("With --batch, the media and questions come from the file. Leave out the others.")
    if arguments.batch and not arguments.out:
        raise ValueError("--batch needs a file for the answers. Add --out answers.jsonl.")
    if not arguments.batch and (arguments.out or arguments.batch_size):
        raise ValueError("--out and --batch-size are for --batch. Add that, or leave them out.")
    if arguments.batch and arguments.draft:
        raise ValueError("--draft is for one answer, and --batch gives many. Leave out --draft.")
    with process_group() as processes:
        if arguments.batch:
            return _answer_batch(arguments, processes)
        images = _settle_question(words, arguments)
        if arguments.chat and processes.size > 1:
            raise ValueError("A chat cannot be shared among processes. Run it without the launcher.")
        if arguments.chat:
            return _chat(images, arguments)
        if processes.leads:
            _report(answer(images, arguments, arguments.audio, arguments.video).result, arguments)
    return 0


def _answer_batch(arguments: Namespace, processes: ProcessGroup) -> int:
    requests = read_requests(arguments.batch) if processes.leads else []
    named = (file for request in requests for file in request.files)
    require_apart(arguments.out, "--out", chain([arguments.batch], pruning_choice(arguments).files, named))
    engine = chosen_engine(arguments, processes)
    counts = answer_file(engine, requests, arguments.out, arguments.batch_size or BATCH_SIZE, terminal)
    if processes.leads:
        result = {"out": str(arguments.out), "requests": len(requests), **counts}
        summary = "{out}: {answered} answered, {earlier} answered earlier, {failed} failed".format(**result)
        emit(json.dumps(result) if arguments.json else one_line(summary))
    return SOME_FAILED if counts["failed"] else 0


def _report(result: Json, arguments: Namespace) -> None:
    if arguments.json:
        emit(json.dumps(result))
    say(
        "{tokens_kept} of {visual_tokens} visual tokens kept to the last layer, {keep:.0%} on average; "
        "the tower ran on {tower_keep:.0%} of the patches; "
        "first token after {time_to_first_token:.2f} s ({device}, {dtype})".format(**result)
    )
    if arguments.audio:
        say("{audio_tokens} audio tokens, {audio_keep:.0%} kept on average".format(**result))


def _chat(images: list[str], arguments: Namespace) -> int:
    """A question that is refused does not end the chat."""
    draft, engine, status = chosen_draft(arguments), chosen_engine(arguments), 0
    media = engine.read(Sources(images, arguments.audio, arguments.video))
    engine.inputs([Dialogue(media, [arguments.question or "?"])])  # media that no question could fit with
    chat = Chat(engine.model, engine, media)
    for question in filter(None, chain([arguments.question], _typed_lines())):
        if question == FORGET:
            chat.forget()
            continue
        try:
            reply, seconds = printed(partial(chat.ask, question, draft=draft), arguments)
        except Exception as error:
            if isinstance(error, OSError) or is_device_fault(error):  # the former from printing
                raise
            cause = cause_of(error)
            if arguments.json:
                emit(json.dumps({"error": cause}))
            say(f"refused: {cause}" + f" {FORGET} forgets the earlier questions." * ("--max-prompt" in cause))
            status = SOME_FAILED
        else:
            _report(result_of(engine, arguments, reply, seconds), arguments)
    return status


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a line in another encoding is refused alone
    if not sys.stdin.isatty():
        yield from (line.lstrip("\ufeff").strip() for line in sys.stdin)
        return
    say(f"Type a question. {FORGET} forgets the earlier ones, and Ctrl-D ends the chat.")
    while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
        yield line.strip()


def _settle_question(words: list[str], arguments: Namespace) -> list[str]:
    """The images. Where the question may be left out, the last word is an image if it names one."""
    may_lack = arguments.audio or arguments.chat
    if not may_lack and len(words) < (1 if arguments.video else 2):
        raise ValueError("The following arguments are required: QUESTION, after one or more images.")
    arguments.question = "" if may_lack and (not words or _names_an_image(words[-1])) else words.pop()
    if not (words or arguments.audio or arguments.video):
        raise ValueError("A chat needs something to be about. Give an image, --video or --audio.")
    return words


def _names_an_image(word: str) -> bool:
    """Also a mistyped name, which must not pass for a question."""
    looks_so = word.lower().endswith(tuple(Image.registered_extensions())) or word.startswith(("http://", "https://"))
    return (looks_so and " " not in word) or os.path.isfile(word)  # noqa: PTH113 - Path raises on long text
