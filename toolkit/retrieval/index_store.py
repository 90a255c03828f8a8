"""An index on disk: a manifest, and numbered safetensors files of pages.

A file is never changed. A later one overrides the pages of earlier ones, and one marked `whole` replaces them all. So
the index is valid after each rename, whenever its writer is killed.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import require_readable, upgraded

from ..storage.files import Json, read_text
from ..storage.staging import staged, write_text

MANIFEST = "manifest.json"
MANIFEST_KEYS = {"format", "model", "fingerprint", "encoding", "pruning"}


class Page(NamedTuple):
    path: str  # relative to the index, so that both can move together
    page: int  # from 1
    pages: int  # of the file
    file_digest: str
    digest: str  # of the pixels
    size: list[int]  # width and height
    rows: int  # of tokens, from which the bands' boxes follow


class Part(NamedTuple):
    pages: list[Page]
    vectors: Tensor  # (pages, bands, size), int8, with zeros where a page has fewer bands
    norms: Tensor  # (pages, bands), float32; negative on that padding


def read_manifest(folder: Path) -> Json:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not an index: it has no {MANIFEST}. Make one with leanvlm index.")
    try:
        manifest = dict(json.loads(read_text(folder / MANIFEST)))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged ({error}). Restore it, or index into a new folder."
        ) from error
    require_readable("index", manifest.get("format", 1), f"The index {folder}")
    if missing := MANIFEST_KEYS - manifest.keys():
        raise InputError(f"{folder / MANIFEST} is not that of a leanvlm index: it lacks {sorted(missing)}.")
    return upgraded("index", manifest, f"The index {folder}")


def write_manifest(folder: Path, manifest: Json) -> None:
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2))


def read_parts(folder: Path) -> list[Part]:
    """Those in force, oldest first."""
    parts = []
    for file in reversed(part_files(folder)):
        try:
            with safe_open(file, "pt", backend="pread") as stored:  # mapping takes only paths that are UTF-8
                notes = stored.metadata()
                pages = [Page(*fields) for fields in json.loads(notes["pages"])]
                parts.append(Part(pages, stored.get_tensor("vectors"), stored.get_tensor("norms")))
        except FileNotFoundError:  # a writer has just joined it into a later one
            if file.is_symlink():
                raise
            return read_parts(folder)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged ({error}). Delete it, and index the pages again.") from error
        if notes.get("whole"):
            break
    return parts[::-1]


def part_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"pages-{'[0-9]' * 9}.safetensors"))


def write_part(folder: Path, part: Part, whole: bool = False) -> None:
    earlier = part_files(folder)
    number = int(earlier[-1].stem.removeprefix("pages-")) + 1 if earlier else 1
    notes = {"pages": json.dumps(part.pages, separators=(",", ":")), "whole": "yes" * whole}
    tensors = {"vectors": part.vectors.contiguous(), "norms": part.norms.contiguous()}
    with staged(folder / f"pages-{number:09}.safetensors") as partial:
        save_file(tensors, partial, notes)
    for file in earlier if whole else ():
        file.unlink()


def joined(parts: list[Part], wanted: Callable[[Page], bool] = lambda _: True) -> Part:
    """The latest entry for each page, without those past the end of their file's latest version.

    They are in the order of their paths, so that an index does not depend on which page was finished first.
    """
    pages = [page for part in parts for page in part.pages]
    latest = {(page.path, page.page): place for place, page in enumerate(pages)}
    totals = {page.path: page.pages for page in pages}
    indices = [i for (path, number), i in sorted(latest.items()) if number <= totals[path] and wanted(pages[i])]
    if len(parts) == 1 and len(indices) == len(pages):
        return parts[0]
    if not parts:
        return Part([], torch.zeros(0, 1, 1, dtype=torch.int8), torch.zeros(0, 1))
    vectors, norms = (_rows([getattr(part, name) for part in parts], indices) for name in ("vectors", "norms"))
    return Part([pages[place] for place in indices], vectors, norms)


def _rows(tensors: Iterable[Tensor], indices: list[int]) -> Tensor:
    everything = torch.cat([tensor for tensor in tensors if len(tensor)] or [*tensors][:1])
    return everything if indices == [*range(len(everything))] else everything[indices]
