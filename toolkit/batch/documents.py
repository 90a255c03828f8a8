"""Questions about each page of files, folders and glob patterns."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from leanvlm.processors.chat_message import Medium
from leanvlm.processors.media.media_sources import URL, is_base64
from leanvlm.processors.media.page_files import SUFFIXES, find_files, open_pages
from leanvlm.utils.checks import InputError

from ..defaults import NEW_TOKENS
from ..engine.messages import with_question
from ..runtime.hardware import cause_of
from ..storage.files import Json
from .request import Defaults, Request, RequestMaker
from .table import Row

WILDCARD = re.compile(r"[*?[]")


class Document(NamedTuple):
    """A file, and its chosen pages."""

    name: str
    source: str | Path
    pages: Sequence[int] = (1,)
    is_paged: bool = False  # a PDF, or a TIFF of several pages
    error: str | None = None


def is_pattern(word: str) -> bool:
    return bool(WILDCARD.search(word)) and not _is_address(word) and not os.path.lexists(word)


def names_documents(words: Sequence[str]) -> bool:
    """Whether they are more than the images of one question. A TIFF beside other images is one of them."""
    if any(is_pattern(word) or os.path.isdir(word) for word in words):  # noqa: PTH112 - Path raises on long text
        return True
    for word in filter(os.path.isfile, words):
        with suppress(Exception), open_pages(Path(word)) as pages:  # a fault is reported when the file is read
            if pages.text or (pages.total > 1 and len(words) == 1):
                return True
    return any(word.lower().endswith(".pdf") and not _is_address(word) for word in words)


def find_documents(words: Sequence[str], pages: Sequence[range] | None, outputs: Collection[Path]) -> list[Document]:
    """`outputs` are this run's own files, which a shell's `*` also names."""
    found, own = dict[str | Path, Document](), {os.path.realpath(path) for path in outputs}
    for word in words:
        if _is_address(word):
            found[word] = Document(word[:200], word)
            continue
        faults = list[OSError]()
        for file in find_files(_places(word), faults.append):
            if file not in found and os.path.realpath(file) not in own:
                found[file] = _document(file, pages)
        found |= {str(fault): Document(word, word, error=str(fault)) for fault in faults}
    if not found:
        raise InputError(f"There is no image or PDF in {', '.join(words)}. Check the path.")
    documents = [*found.values()]
    if all(one.error for one in documents):
        raise InputError(documents[0].error)
    return documents


def _is_address(word: str) -> bool:
    return bool(URL.match(word)) or is_base64(word)


def _places(word: str) -> list[Path]:
    """Of what a pattern matches, only files of pages count; folders do if it ends in a slash."""
    if not is_pattern(word):
        return [Path(word)]
    matches = sorted(glob(os.path.expanduser(word), recursive=True))  # noqa: PTH111, PTH207 - it may be absolute
    if places := [Path(one) for one in matches if Path(one).suffix.lower() in SUFFIXES or one.endswith(os.sep)]:
        return places
    raise InputError(f"No image or PDF matches {word}. Check the pattern.")


def _document(file: Path, chosen: Sequence[range] | None) -> Document:
    name = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
    try:
        if not file.is_file():
            raise InputError(f"{name} is a pipe, a device or a broken link. Give a plain file.")
        with open_pages(Path(name)) as pages:
            total, is_paged = pages.total, pages.total > 1 or pages.text is not None
    except Exception as error:
        return Document(name, file, error=cause_of(error))
    numbers = [page for page in range(1, total + 1) if chosen is None or any(page in one for one in chosen)]
    fault = None if numbers else f"{name} ends at page {total}, before the first of --pages. Choose other pages."
    return Document(name, Path(name), numbers, is_paged, fault)


def read_pages(file: Path, numbers: Sequence[int]) -> tuple[list[Image], str]:
    """The images, and their text layer."""
    with open_pages(file) as pages:
        if max(numbers) > pages.total:
            raise InputError(f"{file} has changed, and now ends at page {pages.total}. Run the command again.")
        return [*map(pages.read, numbers)], "\n".join(map(pages.text, numbers)).strip() if pages.text else ""


def page_rows(
    documents: Sequence[Document], questions: Sequence[str], defaults: Defaults, per_file: bool, limit: int | None
) -> list[Row]:
    """A row for each page or file, with a request for each question.

    Args:
        limit: The most new tokens. Without one, a document's pages are still marked as long answers.
    """
    maker, rows, count = RequestMaker(), list[Row](), 0
    for document in documents:
        for pages, keys, place in _parts(document, per_file):
            requests = []
            for question in questions[:1] if document.error else questions:
                count += 1
                request = Request(count, place, keys, error=document.error, pages=pages if document.is_paged else ())
                if not document.error:
                    dialogue = with_question(defaults.opening, [Medium("image", document.source)], question)
                    request = maker.make(request, dialogue, defaults.options)
                options = replace(request.options, max_new_tokens=limit or (NEW_TOKENS if document.is_paged else None))
                requests.append(request._replace(options=options, is_page=True))
            rows.append(Row(keys, requests))
    return rows


def _parts(document: Document, per_file: bool) -> Iterator[tuple[Sequence[int], Json, str]]:
    """The pages, the first cells and the name of each row."""
    if per_file or document.error:
        yield document.pages, {"file": document.name} | ({} if per_file else {"page": None}), document.name
        return
    for page in document.pages:
        yield [page], {"file": document.name, "page": page}, document.name + f", page {page}" * document.is_paged
