"""Index images, folders and PDFs for search, with a vector for each band of a page."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..checkpoints import fingerprint
from ..conversions.hub_source import Source
from ..conversions.loading import GETTING_A_RETRIEVER, load_processor, load_retriever_config
from ..models.chunked.configuration_chunked import ChunkedImageConfig
from ..processes import ALONE, Team, joined_team
from ..retrieval.index_store import INDEX_FORMAT, MANIFEST, read_manifest, write_manifest
from ..retrieval.indexing import IndexWriter, locked, require_same_model
from ..retrieval.page_encoding import Finding, PageEncoder, ShareDone, Skipped, shares
from ..retrieval.page_files import find_files
from .limit_flags import add_limit_flags, pixel_limit
from .loading_flags import Loader, add_loading_flags, at_revision, chosen_device
from .options import (
    SOME_FAILED,
    add_pruning_flags,
    chosen_settings,
    positive_integer,
    progress_bar,
)
from .terminal import emit, one_line, say

ENCODING = ("chunks", "min_pixels", "max_pixels")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGES", help="images, PDFs, and folders of them")
    parser.add_argument("--model", help=f"a converted retrieval model (default: the index's). {GETTING_A_RETRIEVER}")
    parser.add_argument("--out", type=Path, required=True, metavar="INDEX", help="a new folder, or an index to update")
    for name in ENCODING:
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=positive_integer, metavar="N", help="default: the model's"
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_loading_flags(parser)
    add_pruning_flags(parser)
    add_limit_flags(parser, "image_pixels")


def load_retriever(source: Source, arguments: Namespace, team: Team = ALONE) -> Any:
    return Loader.from_flags(source, load_retriever_config(source), arguments, team).load()


def retriever_config(source: Source, is_remembered: bool) -> ChunkedImageConfig:
    """`is_remembered` if the index names the model, and no flag does."""
    try:
        return load_retriever_config(source)
    except OSError as error:
        moved = " If the index's model has moved, name it with --model." * is_remembered
        raise OSError(f"{error}{moved} {GETTING_A_RETRIEVER}") from error


def named_model(arguments: Namespace, manifest: dict[str, Any]) -> tuple[str, str | None]:
    """The model and its revision: those of the flags, or else the index's own."""
    name = arguments.model or manifest.get("model", "")
    return name, arguments.revision or (manifest.get("revision") if name == manifest.get("model") else None)


def run(arguments: Namespace) -> int:
    with pixel_limit(arguments), joined_team() as team:
        chosen_device(arguments, team)
        if not team.leads:
            team.help_with(_encoder(arguments, team, None).findings)
            return 0
        result = _update(arguments, team)
    summary = "{index}: {encoded} pages encoded, {unchanged} unchanged, {removed} removed".format(**result)
    emit(json.dumps(result) if arguments.json else f"{one_line(summary)}; {len(result['skipped'])} skipped")
    return SOME_FAILED if result["skipped"] else 0


def _encoder(arguments: Namespace, team: Team, writer: Any) -> PageEncoder:
    """Only the leader has a `writer`, and tells the others what the index holds."""
    folder, manifest, pages = team.from_leader(lambda: (writer.folder, writer.manifest, writer.pages))
    source = at_revision(manifest["model"], manifest.get("revision"))
    if not team.leads:  # on another machine, the same path may hold another model
        require_same_model(folder, manifest, source)
    return PageEncoder(folder, manifest, pages, cache(lambda: load_retriever(source, arguments, team)))


def _update(arguments: Namespace, team: Team) -> dict[str, Any]:
    skipped: set[Skipped] = set()
    folder = arguments.out
    files = find_files(arguments.pages, lambda error: _skip(Skipped(Path(), 0, str(error)), skipped))
    stored = _stored_manifest(folder)
    if not files and stored is None:
        raise ValueError(f"There is no image or PDF in {', '.join(map(str, arguments.pages))}. Check the folder.")
    manifest = _manifest(arguments, stored)
    with locked(folder):
        if _stored_manifest(folder) != stored:
            raise ValueError(f"Another process has just changed the index {folder}. Run the command again.")
        if manifest != stored:
            write_manifest(folder, manifest)
        writer, parts = IndexWriter(folder, manifest), shares(files, team.size)
        with progress_bar("indexing", "file" if len(parts) == len(files) else "part", total=len(parts)) as bar:
            for found in team.stream(parts, _encoder(arguments, team, writer).findings):
                _take(found, writer, skipped, bar)
        writer.finish(arguments.pages)
    return {
        "index": str(folder),
        **writer.counts,
        "skipped": [one.reason for one in sorted(skipped)],
    }


def _take(found: Finding, writer: IndexWriter, skipped: set[Skipped], bar: Any) -> None:
    writer.take(found)
    if isinstance(found, Skipped):
        _skip(found, skipped)
    bar.set_postfix(pages=writer.counts.total(), refresh=False)
    bar.update(isinstance(found, ShareDone))


def _skip(found: Skipped, skipped: set[Skipped]) -> None:
    """Each process that has a share of a damaged file finds it so."""
    if found not in skipped:
        say(f"skipped: {found.reason}")
    skipped.add(found)


def _stored_manifest(folder: Path) -> dict[str, Any] | None:
    return read_manifest(folder) if (folder / MANIFEST).exists() else None


def _manifest(arguments: Namespace, stored: dict[str, Any] | None) -> dict[str, Any]:
    """An index keeps its settings: flags may repeat them, but not change them."""
    name, revision = named_model(arguments, stored or {})
    if not name:
        raise ValueError(f"A new index needs --model, a converted retrieval model. {GETTING_A_RETRIEVER}")
    source = at_revision(name, revision)
    config = retriever_config(source, is_remembered=not arguments.model)
    asked = {name: getattr(arguments, name) for name in ENCODING}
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
    model = {"model": str(Path(name).resolve()) if Path(name).is_dir() else name}
    model |= {"revision": revision} if revision else {}
    weights = fingerprint(source) if stored is None else stored["fingerprint"]  # that one was checked above
    return {"format": INDEX_FORMAT, **model, "fingerprint": weights, **settings}
