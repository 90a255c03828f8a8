"""Bringing an index up to date with files of pages. Each page is stored as soon as it is encoded."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.functional import pad

from leanvlm.conversions.hub_source import Source
from leanvlm.utils.checks import InputError

from ..runtime.checkpoints import fingerprint
from ..storage.files import Json, only_writer
from ..storage.staging import needing_space
from .index_store import MANIFEST, Page, Part, joined, part_files, read_parts, write_part
from .page_encoding import Finding, NewPage, ShardDone
from .page_index import file_of

LOCK = ".lock"
PARTS_AT_MOST = 1000  # then they are joined, so that the folder stays quick to read


def require_same_model(folder: Path, manifest: Json, source: Source) -> None:
    if fingerprint(source) != manifest["fingerprint"]:
        raise InputError(
            f"The index {folder} was made by {manifest['model']}, and {source} is another model: their weights differ. "
            "Give the first as --model, or index into a new folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make or take the folder of an index, for one writer, and clear away what a killed one left."""
    if folder.is_file() or (not (folder / MANIFEST).exists() and any(folder.glob("[!.]*"))):
        raise FileExistsError(f"{folder} holds something other than an index. Give a new folder as --out.")
    with needing_space(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with only_writer(folder / LOCK, f"the index {folder}"):
        for partial in folder.glob(".*.partial.*"):
            partial.unlink()
        yield


class IndexWriter:
    """Stores what a `PageEncoder` finds. `counts` tells what became of the pages."""

    def __init__(self, folder: Path, manifest: Json) -> None:
        self.folder, self.manifest = folder.resolve(), manifest
        self.counts = Counter(encoded=0, unchanged=0, removed=0)
        self.by_pixels: dict[str, tuple[int, Part, int]] = {}
        self._read()

    def _read(self) -> None:
        """Pixels that have left the index stay known, since the encoders count on them."""
        stored, self.written = joined(read_parts(self.folder)), 0
        self.pages = stored.pages
        self.by_pixels |= {page.digest: (page.rows, stored, place) for place, page in enumerate(stored.pages)}

    def take(self, found: Finding) -> None:
        if isinstance(found, NewPage):
            self._store(found)
        elif isinstance(found, ShardDone):
            self.counts["unchanged"] += found.unchanged

    def _store(self, found: NewPage) -> None:
        page = found.page
        if page.digest in self.by_pixels:
            rows, stored, place = self.by_pixels[page.digest]
            part = Part([page._replace(rows=rows)], stored.vectors[place, None], stored.norms[place, None])
            self.counts["unchanged"] += 1
        else:
            vectors = torch.as_tensor(found.vectors)[None]
            missing = self.manifest["encoding"]["chunks"] - vectors.shape[1]
            norms = pad(vectors.float().norm(dim=2), (0, missing), value=-1)
            part = Part([page], pad(vectors, (0, 0, 0, missing)), norms)
            self.counts["encoded"] += 1
        write_part(self.folder, part)
        self.by_pixels[page.digest], self.written = (part.pages[0].rows, part, 0), self.written + 1
        if self.written >= PARTS_AT_MOST:
            self.finish([])
            self._read()

    def finish(self, paths: Sequence[Path]) -> None:
        """Join the index into one file, without the pages of files that are gone from the folders among `paths`."""
        folders = [place.resolve() for place in paths if os.path.isdir(place)]  # noqa: PTH112 - Path may raise

        def is_wanted(page: Page) -> bool:
            file = file_of(self.folder, page)
            return not any(file.is_relative_to(folder) for folder in folders) or not _is_gone(file)

        current = joined(read_parts(self.folder))
        kept = joined([current], is_wanted)
        self.counts["removed"] += len(current.pages) - len(kept.pages)
        if len(part_files(self.folder)) > 1 or kept is not current:
            write_part(self.folder, kept, whole=True)


def _is_gone(file: Path) -> bool:
    """Not if it merely cannot be reached."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
