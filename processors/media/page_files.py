"""Finding files of pages, and reading their pages: images, multi-page TIFFs and PDFs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from math import prod, sqrt
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import Image

from ...utils.checks import InputError
from .image_files import IMAGE_SUFFIXES, NotAnImage, open_image, page_frames, seek_page
from .image_reading import as_shown

SUFFIXES = {".pdf", *IMAGE_SUFFIXES}
PDF_DPI = 150
# A PDF may claim any size, in any unit. A letter page has 2.1 million pixels.
LEAST_PDF_PIXELS, MOST_PDF_PIXELS = 2_000_000, 25_000_000


class Pages(NamedTuple):
    total: int
    read: Callable[[int], Image.Image]  # takes a page's number, from 1
    text: Callable[[int], str] | None = None  # a PDF's text layer


def find_files(places: Sequence[Path], on_error: Callable[[OSError], None]) -> list[Path]:
    """Each named file, and within folders the images and PDFs that are not hidden. Linked folders are left out.

    An unreachable path goes to `on_error`. If all are unreachable, the first error is raised.
    """
    errors = {path: error for path in places if (error := _access_error(path))}
    if errors and len(errors) == len(set(places)):
        raise errors[places[0]]
    for error in errors.values():
        on_error(error)
    files = []
    for path in (path for path in places if path not in errors):
        files += [] if path.is_dir() else [path]
        walk = os.walk(path, onerror=lambda error: on_error(_with_advice(error))) if path.is_dir() else ()
        for folder, folders, names in walk:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            shown = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            files += [file for file in shown if file.suffix.lower() in SUFFIXES]
    return [*dict.fromkeys(file.parent.resolve() / file.name for file in files)]


def _access_error(path: Path) -> OSError | None:
    try:
        return None if path.exists() else FileNotFoundError(f"There is no file or folder {path}. Check the path.")
    except OSError as error:
        return _with_advice(error)


def _with_advice(error: OSError) -> OSError:
    return OSError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


@contextmanager
def open_pages(path: Path) -> Iterator[Pages]:
    """Pillow and PDFium tell the format by the contents. If both refuse, the name decides whose reason is given."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        try:
            pages = _image_pages(open_image(file, str(path)), str(path))
        except NotAnImage as refusal:
            try:
                pages = stack.enter_context(_open_pdf(file, path))
            except InputError as error:
                raise (error if path.suffix.lower() == ".pdf" else refusal) from error.__cause__
        yield pages


def _image_pages(image: Image.Image, name: str) -> Pages:
    frames = page_frames(image)

    def read(page: int) -> Image.Image:
        if not 0 < page <= len(frames):
            raise InputError(f"{name} has no page {page}: it has {len(frames)}. Index it again, into a new folder.")
        seek_page(image, frames[page - 1], name)
        return as_shown(image, name).copy()

    return Pages(len(frames), read)


@contextmanager
def _open_pdf(file: BinaryIO, path: Path) -> Iterator[Pages]:
    try:
        import pypdfium2
    except ImportError as error:
        raise InputError(f"{path} is a PDF, which needs PDFium: pip install pypdfium2") from error
    try:
        document = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error).lower() or "security" in str(error).lower():
            raise InputError(f"{path} is encrypted. Save a copy without the password.") from error
        raise InputError(f"{path} is damaged ({error}). Save or copy it again.") from error

    def read(number: int) -> Image.Image:
        try:
            with closing(document[number - 1]) as page:
                area = prod(page.get_size())
                scale = min(max(PDF_DPI / 72, sqrt(LEAST_PDF_PIXELS / area)), sqrt(MOST_PDF_PIXELS / area))
                return page.render(scale).to_pil().convert("RGB")
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"{path} is damaged ({error}). Save or copy it again.") from error

    def text(number: int) -> str:
        """A page without a readable text layer has none."""
        with suppress(pypdfium2.PdfiumError), closing(document[number - 1]) as page:
            return page.get_textpage().get_text_bounded()
        return ""

    with closing(document):
        document.init_forms()
        yield Pages(len(document), read, text)
