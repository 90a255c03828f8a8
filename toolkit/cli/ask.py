"""`leanvlm ask`: telling from the arguments what is asked for."""

import os
from argparse import Namespace
from glob import glob

from PIL import Image

from leanvlm.utils.checks import InputError

from ..batch.documents import is_pattern, names_documents
from ..runtime.cluster import ray_cluster
from ..runtime.processes import process_group
from .ask_many import answer_batch, answer_documents, writes_documents
from .asking import answer, report, require_question
from .chat import chat

# The flags that make no sense in each kind of run, and what is said about them.
REFUSED = {
    "batch": (("questions", "pages", "per", "draft"), "does not go with --batch, whose file says what to ask"),
    "chat": (("questions", "per", "out", "batch_size", "ray"), "does not go with --chat"),
    "documents": (("audio", "video", "draft"), "is for one answer, and these arguments ask for a row for each page"),
    "one": (("batch_size", "ray"), "is for --batch and documents"),
}


def run(arguments: Namespace) -> int:
    words = [*(arguments.images or ()), *(() if arguments.question is None else [arguments.question])]
    if arguments.batch and (words or arguments.audio or arguments.video):
        raise InputError("With --batch, the media and questions come from the file. Leave out the others.")
    if arguments.batch and not arguments.out:
        raise InputError("--batch needs a file for the answers. Add --out answers.jsonl.")
    words = words if arguments.batch else _settle_question(words, arguments)
    _check_flags(kind := _kind(words, arguments), arguments)
    with process_group() as processes, ray_cluster(arguments.ray, arguments.device, processes.size) as cluster:
        if kind == "batch":
            return answer_batch(arguments, processes, cluster)
        if kind == "documents":
            return answer_documents(words, arguments, processes, cluster)
        if kind == "chat" and processes.size > 1:
            raise InputError("A chat cannot be shared among processes. Run it without the launcher.")
        if kind == "chat":
            return chat(words, arguments)
        if processes.leads:
            done = answer(words, arguments, arguments.audio, arguments.video)
            report(done.engine, done.result, arguments)
    return 0


def _kind(words: list[str], arguments: Namespace) -> str:
    if arguments.batch or arguments.chat:
        return "batch" if arguments.batch else "chat"
    wants_rows = arguments.questions or arguments.pages or arguments.per or arguments.out
    if wants_rows and not words:
        raise InputError("--question, --pages, --per and --out are for images, PDFs and folders. Name some.")
    return "documents" if wants_rows or names_documents(words) else "one"


def _check_flags(kind: str, arguments: Namespace) -> None:
    names, reason = REFUSED[kind]
    for name in filter(vars(arguments).get, names):
        flag = "question" if name == "questions" else name.replace("_", "-")
        raise InputError(f"--{flag} {reason}. Leave it out.")
    if arguments.delimiter and not (arguments.out and arguments.out.suffix.lower() == ".csv"):
        raise InputError("--delimiter is for an --out that ends in .csv. Add that, or leave it out.")
    if arguments.image_folder and not (arguments.batch or arguments.messages):
        raise InputError("--image-folder is for the names in --batch or --messages. Give the folder as an argument.")


def _settle_question(words: list[str], arguments: Namespace) -> list[str]:
    """The images. Where the question may be left out, the last word is an image if it names one."""
    if arguments.questions:
        return words
    if writes_documents(arguments) and words and _names_files(words[-1]):
        arguments.question = None  # the model's usual prompt
        return words
    may_lack = arguments.audio or arguments.chat or (arguments.messages and not words)
    if not may_lack and len(words) < (1 if arguments.video or arguments.messages else 2):
        raise InputError("The following arguments are required: QUESTION, after one or more images.")
    arguments.question = "" if may_lack and (not words or _names_an_image(words[-1])) else words.pop()
    require_question(arguments.question)
    if not (words or arguments.audio or arguments.video or arguments.messages):
        raise InputError("A chat needs something to be about. Give an image, --video, --audio or --messages.")
    return words


def _names_an_image(word: str) -> bool:
    """Also a mistyped name, which must not pass for a question."""
    suffixes = (*Image.registered_extensions(), ".pdf")
    looks_so = word.lower().endswith(suffixes) or word.startswith(("http://", "https://"))
    return (looks_so and " " not in word) or os.path.exists(word)  # noqa: PTH110 - Path raises on long text


def _names_files(word: str) -> bool:
    """A prompt may have a question mark or a bracket too, but then it matches no file."""
    is_named = _names_an_image(word) or (word.lower().endswith(".pdf") and " " not in word)
    return is_named or (is_pattern(word) and bool(glob(os.path.expanduser(word), recursive=True)))  # noqa: PTH111, PTH207
