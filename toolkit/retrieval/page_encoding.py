"""Finding and encoding the pages that an index lacks. It writes nothing, so several processes can do it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from leanvlm.models.chunked.bands import to_int8
from leanvlm.models.chunked.modeling_chunked import ChunkedImageModel
from leanvlm.processors.media.page_files import open_pages
from leanvlm.utils.checks import InputError

from ..runtime.hardware import cause_of, is_device_fault
from ..storage.files import Json, digest_of
from .index_store import Page

WITH_MANY_PAGES = (".pdf", ".tif", ".tiff")


class Shard(NamedTuple):
    """Every `step`th page of a file, from `first` on."""

    file: Path
    first: int = 1
    step: int = 1


class NewPage(NamedTuple):
    page: Page
    vectors: np.ndarray | None  # (bands, size), int8. None if the index has a page with the same pixels


class Skipped(NamedTuple):
    file: Path
    page: int  # 0 for the whole file
    reason: str


class ShardDone(NamedTuple):
    unchanged: int  # pages that were not even read


Finding = NewPage | Skipped | ShardDone


def shards(files: Sequence[Path], processes: int) -> list[Shard]:
    """A long document is not left to one process."""
    steps = (processes if file.suffix.lower() in WITH_MANY_PAGES else 1 for file in files)
    return [Shard(file, first, step) for file, step in zip(files, steps, strict=True) for first in range(1, step + 1)]


class PageEncoder:
    """`indexed` are the pages that the index has. `load_model` is called at the first page that needs it."""

    def __init__(
        self, folder: Path, manifest: Json, indexed: Sequence[Page], load_model: Callable[[], ChunkedImageModel]
    ) -> None:
        self.folder, self.manifest, self.load_model = folder, manifest, load_model
        self.known_pixels = {page.digest for page in indexed}
        self.by_file: dict[str, list[Page]] = defaultdict(list)
        for page in indexed:
            self.by_file[page.path].append(page)

    def findings(self, shard: Shard) -> Iterator[Finding]:
        """What cannot be read or encoded is `Skipped`. A fault in loading the model, or of the device, is raised."""
        for found in self._read(shard):
            yield found if isinstance(found, Skipped | ShardDone) else self._encoded(shard.file, *found)

    def _read(self, shard: Shard) -> Iterator[tuple[Page, Image] | Skipped | ShardDone]:
        file, done = shard.file, {}
        try:
            path, digest = _relative(file, self.folder), digest_of(file)
            done = {page.page: page for page in self.by_file.get(path, ()) if page.file_digest == digest}
            if not done or len(done) < next(iter(done.values())).pages:
                with open_pages(file) as pages:
                    for number in (one for one in range(shard.first, pages.total + 1, shard.step) if one not in done):
                        try:
                            image = pages.read(number)
                            pixels = sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:32]
                        except Exception as error:
                            yield Skipped(file, number, f"page {number}: " * (pages.total > 1) + _reason(file, error))
                            continue
                        yield Page(path, number, pages.total, digest, pixels, [*image.size], 0), image
        except Exception as error:
            yield Skipped(file, 0, _reason(file, error))
        yield ShardDone(len(done) if shard.first == 1 else 0)

    @torch.no_grad()
    def _encoded(self, file: Path, page: Page, image: Image) -> NewPage | Skipped:
        if page.digest in self.known_pixels:
            return NewPage(page, None)
        model = self.load_model()
        try:
            inputs = self._inputs(model, image)
            rows = int(inputs["image_grid_thw"][0, 1]) // model.config.vision_config.spatial_merge_size
            embeddings = model(**inputs, pruning=self.manifest["pruning"]).embeddings.cpu()
            if not embeddings.isfinite().all():
                raise InputError(f"The model's output is not finite in {model.dtype}. Give another --dtype.")
        except Exception as error:
            if is_device_fault(error):
                raise
            return Skipped(file, page.page, f"{file}, page {page.page}: {cause_of(error)}")
        self.known_pixels.add(page.digest)
        return NewPage(page._replace(rows=rows), to_int8(embeddings)[0].numpy())

    def _inputs(self, model: ChunkedImageModel, image: Image) -> Mapping[str, Tensor]:
        try:
            return model.prepare_images(image, **self.manifest["encoding"])
        except InputError as error:  # it starts with the image's place in the batch
            raise InputError(str(error).partition(": ")[2] or error) from error


def _reason(file: Path, error: Exception) -> str:
    """The readers' own errors name the file."""
    cause = cause_of(error)
    return cause if file.name in str(error) else f"{file}: {cause}"


def _relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file, folder) if file.drive == folder.drive else file).as_posix()
