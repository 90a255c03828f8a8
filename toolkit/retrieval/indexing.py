"""Bringing an index up to date with files of pages. Each page is stored as soon as it is encoded."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import pad

from ..conversions.loading import Source
from ..conversions.shards import read_shard, shard_names
from ..models.chunked.band_scoring import to_int8
from .index_store import MANIFEST, Page, Part, joined, part_files, read_parts, write_part
from .page_files import digest_of, open_pages
from .page_index import file_of

LOCK = ".lock"
PARTS_AT_MOST = 1000  # then they are joined, so that the folder stays quick to read
SAMPLED = 1 << 16


def fingerprint(source: Source) -> str:
    """Names a model by its weights: all of a small tensor, and evenly spread values of a large one."""
    digests = []
    for shard in shard_names(source):
        for name, tensor in read_shard(source, shard).items():
            values = tensor.flatten()
            if len(values) > SAMPLED:  # in runs, so that few of the file's pages are read
                values = values[: len(values) // 64 * 64].view(64, -1)[:, : SAMPLED // 64]
            digests.append(sha256(f"{name}{tuple(tensor.shape)}".encode() + values.float().numpy().tobytes()).digest())
    return sha256(b"".join(sorted(digests))).hexdigest()[:32]


def require_same_model(folder: Path, manifest: dict[str, Any], source: Source) -> None:
    if fingerprint(source) != manifest["fingerprint"]:
        raise ValueError(
            f"The index {folder} was made by {manifest['model']}, and {source} is another model: their weights differ. "
            "Give the first as --model, or index into a new folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make or take the folder of an index, for one writer, and clear away what a killed one left."""
    if folder.is_file() or (not (folder / MANIFEST).exists() and any(folder.glob("[!.]*"))):
        raise FileExistsError(f"{folder} holds something other than an index. Give a new folder as --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK, blocking=False):
            for partial in folder.glob(".*.partial.*"):
                partial.unlink()
            yield
    except Timeout as error:
        raise ValueError(f"Another process is writing the index {folder}. Wait for it to end.") from error


class Indexer:
    """`load_model` is called at the first page that needs it. `counts` tells what became of the pages."""

    def __init__(self, folder: Path, manifest: dict[str, Any], load_model: Callable[[], Any]) -> None:
        self.folder, self.manifest, self.load_model = folder.resolve(), manifest, load_model
        self.counts = Counter(encoded=0, unchanged=0, removed=0)
        self._read()

    def _read(self) -> None:
        stored, self.written = joined(read_parts(self.folder)), 0
        self.by_pixels = {page.digest: (page.rows, stored, place) for place, page in enumerate(stored.pages)}
        self.by_file: dict[str, list[Page]] = defaultdict(list)
        for page in stored.pages:
            self.by_file[page.path].append(page)

    def add(self, file: Path, on_page: Callable[[], Any], on_error: Callable[[Exception], None]) -> None:
        """What cannot be read goes to `on_error`. Trouble with the model or the index itself is raised."""
        for page, image in self._new_pages(file, on_error):
            if page.digest in self.by_pixels:
                rows, stored, place = self.by_pixels[page.digest]
                vectors, norms = stored.vectors[place, None], stored.norms[place, None]
                self.counts["unchanged"] += 1
            else:
                model = self.load_model()
                try:
                    inputs = model.prepare_images(image, **self.manifest["encoding"])
                except ValueError as error:
                    on_error(ValueError(f"{file}, page {page.page}: {str(error).partition(': ')[2]}"))
                    continue
                rows = int(inputs["image_grid_thw"][0, 1]) // model.config.vision_config.spatial_merge_size
                vectors, norms = self._encode(model, inputs)
                self.counts["encoded"] += 1
            part = Part([page._replace(rows=rows)], vectors, norms)
            write_part(self.folder, part)
            self.by_pixels[page.digest], self.written = (rows, part, 0), self.written + 1
            on_page()
            if self.written >= PARTS_AT_MOST:
                self.finish([])
                self._read()

    def _new_pages(self, file: Path, on_error: Callable[[Exception], None]) -> Iterator[tuple[Page, Image]]:
        try:
            path, digest = _relative(file, self.folder), digest_of(file)
            done = {page.page: page for page in self.by_file.get(path, ()) if page.file_digest == digest}
            self.counts["unchanged"] += len(done)
            if done and len(done) == next(iter(done.values())).pages:
                return
            with open_pages(file) as pages:
                for number in (number for number in range(1, pages.total + 1) if number not in done):
                    try:
                        image = pages.read(number)
                    except ValueError as error:
                        on_error(ValueError(f"page {number}: {error}") if pages.total > 1 else error)
                        continue
                    pixels = sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
                    yield Page(path, number, pages.total, digest, pixels, [*image.size], 0), image
        except (ValueError, OSError) as error:
            on_error(error)

    @torch.no_grad()
    def _encode(self, model: Any, inputs: Any) -> tuple[Tensor, Tensor]:
        embeddings = model(**inputs, pruning=self.manifest["pruning"]).embeddings.cpu()
        if not embeddings.isfinite().all():
            raise ValueError(f"The model's output is not finite in {model.dtype}. Give another --dtype.")
        vectors, missing = to_int8(embeddings), self.manifest["encoding"]["chunks"] - embeddings.shape[1]
        return pad(vectors, (0, 0, 0, missing)), pad(vectors.float().norm(dim=2), (0, missing), value=-1)

    def finish(self, places: Sequence[Path]) -> None:
        """Join the index into one file, without the pages of files that are gone from the folders among `places`."""
        folders = [place.resolve() for place in places if place.is_dir()]

        def is_wanted(page: Page) -> bool:
            file = file_of(self.folder, page)
            return not any(file.is_relative_to(folder) for folder in folders) or not _is_gone(file)

        current = joined(read_parts(self.folder))
        kept = joined([current], is_wanted)
        self.counts["removed"] += len(current.pages) - len(kept.pages)
        if len(part_files(self.folder)) > 1 or kept is not current:
            write_part(self.folder, kept, whole=True)


def _relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file, folder) if file.drive == folder.drive else file).as_posix()


def _is_gone(file: Path) -> bool:
    """Not if it merely cannot be reached."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
