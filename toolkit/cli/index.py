"""Index images, folders and PDFs for search, with a vector for each band of a page."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..conversions.loading import load, load_processor, load_retriever_config
from ..hardware import pick_device, pick_dtype
from ..retrieval.index_store import INDEX_FORMAT, MANIFEST, read_manifest, write_manifest
from ..retrieval.indexing import Indexer, fingerprint, locked, require_same_model
from ..retrieval.page_files import find_files
from .options import add_hardware_flags, add_pruning_flags, chosen_settings, positive_integer

SOME_SKIPPED = 1
ENCODING = ("chunks", "min_pixels", "max_pixels")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGES", help="images, PDFs, and folders of them")
    parser.add_argument("--model", help="a converted retrieval model (default: that of the existing index)")
    parser.add_argument("--out", type=Path, required=True, metavar="INDEX", help="a new folder, or an index to update")
    for name in ENCODING:
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=positive_integer, metavar="N", help="default: the model's"
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_hardware_flags(parser)
    add_pruning_flags(parser)


def load_retriever(source: str, arguments: Namespace) -> Any:
    device = pick_device(arguments.device)
    return load(
        source, dtype=pick_dtype(device, load_retriever_config(source).dtype, arguments.dtype), device_map=device
    )


def run(arguments: Namespace) -> int:
    skipped: list[str] = []

    def skip(error: Exception) -> None:
        skipped.append(" ".join(str(error).split()))
        tqdm.write(f"skipped: {skipped[-1]}", sys.stderr)

    files, folder = find_files(arguments.pages, skip), arguments.out
    stored = _stored_manifest(folder)
    if not files and stored is None:
        raise ValueError(f"There is no image or PDF in {', '.join(map(str, arguments.pages))}. Check the folder.")
    pick_device(arguments.device)
    manifest = _manifest(arguments, stored)
    with locked(folder):
        if _stored_manifest(folder) != stored:
            raise ValueError(f"Another process has just changed the index {folder}. Run the command again.")
        if manifest != stored:
            write_manifest(folder, manifest)
        indexer = Indexer(folder, manifest, cache(lambda: load_retriever(manifest["model"], arguments)))
        with tqdm(files, "indexing", unit="file", mininterval=0.1 if sys.stderr.isatty() else 30) as bar:

            def show_pages() -> None:
                bar.set_postfix(pages=indexer.counts.total(), refresh=sys.stderr.isatty())

            for file in bar:
                indexer.add(file, show_pages, skip)
        indexer.finish(arguments.pages)
    result = {"index": str(folder), **indexer.counts, "skipped": skipped}
    summary = "{index}: {encoded} pages encoded, {unchanged} unchanged, {removed} removed".format(**result)
    print(json.dumps(result) if arguments.json else f"{summary}; {len(skipped)} skipped")
    return SOME_SKIPPED if skipped else 0


def _stored_manifest(folder: Path) -> dict[str, Any] | None:
    return read_manifest(folder) if (folder / MANIFEST).exists() else None


def _manifest(arguments: Namespace, stored: dict[str, Any] | None) -> dict[str, Any]:
    """An index keeps its settings: flags may repeat them, but not change them."""
    if not (source := str(arguments.model or (stored or {}).get("model", ""))):
        raise ValueError("A new index needs --model: a retrieval model that leanvlm convert wrote.")
    config, asked = load_retriever_config(source), {name: getattr(arguments, name) for name in ENCODING}
    if stored is not None:
        require_same_model(arguments.out, stored, source)
        config.pruning = stored["pruning"]
        asked = {name: stored["encoding"][name] if value is None else value for name, value in asked.items()}
    before = config.pruning_settings().to_dict()
    settings = {
        "encoding": asdict(load_processor(source).encoding(**asked)),
        "pruning": chosen_settings(config, arguments).to_dict(),
    }
    if stored is not None and settings != (own := {"encoding": stored["encoding"], "pruning": before}):
        raise ValueError(f"The index {arguments.out} has the settings {own}. Keep to them, or index into a new folder.")
    name = str(Path(source).resolve()) if Path(source).is_dir() else source
    weights = fingerprint(source) if stored is None else stored["fingerprint"]  # that one was checked above
    return {"format": INDEX_FORMAT, "model": name, "fingerprint": weights, **settings}
