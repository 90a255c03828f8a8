"""Exact search over an index."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from PIL.ImageDraw import Draw
from torch import Tensor
from torch.nn.functional import normalize

from leanvlm.processors.image_chunks import ImageEncodingConfig
from leanvlm.processors.media.page_files import open_pages
from leanvlm.utils.checks import InputError, positive

from ..storage.files import Json, digest_of
from .index_store import Page, joined, read_manifest, read_parts

MARK = (213, 94, 0)
VALUES_AT_ONCE = 1 << 19  # as float32 they stay in the CPU's cache, so that only the int8 values are read from memory


class Hit(NamedTuple):
    file: Path
    page: int  # from 1
    score: float
    band: int  # from 0
    box: tuple[int, int, int, int]  # left, top, right and bottom in the page's pixels
    size: tuple[int, int]  # of the page
    file_digest: str

    def draw(self) -> Image:
        """The page, with the band marked."""
        if digest_of(self.file) != self.file_digest:
            raise InputError(
                f"{self.file} has changed since it was indexed, so the band cannot be drawn. Index it again."
            )
        with open_pages(self.file) as pages:
            image = pages.read(self.page).resize(self.size)
        left, top, right, bottom = self.box
        Draw(image, "RGBA").rectangle((left, top, right - 1, bottom - 1), (*MARK, 40), MARK, 1 + right // 300)
        return image


@dataclass(frozen=True)
class PageIndex:
    """`vectors` is (pages, bands, size) in int8. `norms` is (pages, bands), and negative where a page has no band."""

    folder: Path
    manifest: Json
    pages: list[Page]
    vectors: Tensor
    norms: Tensor

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "PageIndex":
        path = Path(folder).resolve()
        return cls(path, read_manifest(path), *joined(read_parts(path)))

    def search(self, query: np.ndarray | Tensor, top: int = 5) -> list[Hit]:
        """The best pages for one query's vector, each by its best band's cosine."""
        top, vector = positive("top", top, 5), normalize(torch.as_tensor(query).float().flatten(), dim=0).cpu()
        if not self.pages:
            return []
        if len(vector) != self.vectors.shape[2]:
            raise InputError(f"The query has {len(vector)} values, and the index {self.vectors.shape[2]}. Give one.")
        blocks = self.vectors.flatten(0, 1).split(max(1, VALUES_AT_ONCE // len(vector)))
        products, buffer = torch.empty(self.norms.numel()), torch.empty(blocks[0].shape)
        for block, own in zip(blocks, products.split(len(buffer)), strict=True):
            torch.mv(buffer[: len(block)].copy_(block), vector, out=own)
        cosines = (products.view_as(self.norms) / self.norms.clamp(min=1)).masked_fill(self.norms < 0, -torch.inf)
        scores, indices = cosines.amax(1).topk(min(top, len(cosines)))
        bands = cosines[indices].argmax(1)
        return [self.hit(*found) for found in zip(indices.tolist(), bands.tolist(), scores.tolist(), strict=True)]

    def hit(self, place: int, band: int, score: float = 0.0) -> Hit:
        """Where `vectors[place, band]` came from."""
        page = self.pages[place]
        size = page.size[0], page.size[1]
        box = ImageEncodingConfig(**self.manifest["encoding"]).band_boxes(size, page.rows)[band]
        return Hit(file_of(self.folder, page), page.page, score, band, box, size, page.file_digest)


def file_of(folder: Path, page: Page) -> Path:
    return Path(os.path.normpath(folder / page.path))
