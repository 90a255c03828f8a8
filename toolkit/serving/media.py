"""A request's media. The engine takes a string for a path, so it only ever gets bytes from here."""

from collections import Counter
from collections.abc import Iterable
from io import BytesIO
from typing import NamedTuple

from leanvlm.processors.chat_message import Dialogue, map_media, media_in
from leanvlm.processors.media.image_files import NotAnImage, open_image, page_frames
from leanvlm.processors.media.media_sources import URL, inline_content
from leanvlm.utils.checks import InputError

# Pillow reads more, but hands some to other programs: EPS is code that Ghostscript runs.
IMAGE_FORMATS = ("PNG", "JPEG", "MPO", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
REMEDY = "The server reads no local files. Send the content as a URI, such as data:image/png;base64,iVBORw0KGg..."


class Attachment(NamedTuple):
    name: str  # for messages, such as "Image 2"
    source: bytes | str  # the file's content, or a URL that is still to be fetched


def attachments_of(dialogue: Dialogue) -> list[Attachment]:
    """In the order of the dialogue's media."""
    counts, attachments = Counter[str](), []
    for medium in media_in(dialogue):
        counts[medium.kind] += 1
        attachments.append(Attachment(f"{medium.kind.capitalize()} {counts[medium.kind]}", medium.source))
    return attachments


def with_contents(dialogue: Dialogue, contents: Iterable[bytes | str]) -> Dialogue:
    """Each medium's source is the next of `contents`."""
    sources = iter(contents)
    return map_media(dialogue, lambda medium: medium._replace(source=next(sources)))


def decoded(source: object, name: str) -> bytes | str:
    """Whatever is not an http or https URL is base64, even if it looks like a path."""
    if not isinstance(source, str):
        raise InputError(f"{name} is not a string. {REMEDY}")
    if URL.match(source):
        return source
    try:
        return inline_content(source)
    except ValueError as error:
        raise InputError(f"{name} is not valid base64. {REMEDY}") from error


def check_image(content: bytes, name: str) -> None:
    """By its header."""
    try:
        image = open_image(BytesIO(content), f"given as {name.lower()}")
    except NotAnImage as error:
        raise InputError(f"{name} is in no known format, such as PNG or JPEG. {REMEDY}") from error
    if image.format not in IMAGE_FORMATS:
        raise InputError(f"{name} is {image.format}, which the server does not read. Save it as PNG or JPEG.")
    if (pages := len(page_frames(image))) > 1:
        raise InputError(f"{name} has {pages} pages. Send each page as an image of its own.")
