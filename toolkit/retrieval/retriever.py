"""Running an index's model: on a query, and on pages to make or update the index, in one process or several."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leanvlm.conversions.hub_source import Source
from leanvlm.conversions.loading import GETTING_A_RETRIEVER, load_processor, load_retriever_config
from leanvlm.models.chunked.configuration_chunked import ChunkedImageConfig
from leanvlm.models.chunked.modeling_chunked import ChunkedImageModel
from leanvlm.processors.media.input_limits import Limits
from leanvlm.processors.media.page_files import find_files
from leanvlm.utils.checks import InputError, require_valid_text
from leanvlm.utils.migrations import FORMATS

from ..runtime.checkpoints import fingerprint
from ..runtime.cluster import Cluster
from ..runtime.loader import Loader, at_revision
from ..runtime.pruning_choice import PruningChoice
from ..runtime.reporting import Reporter
from ..storage.files import Json
from .index_store import MANIFEST, Page, read_manifest, write_manifest
from .indexing import IndexWriter, locked, require_same_model
from .page_encoding import Finding, PageEncoder, Shard, ShardDone, Skipped, shards
from .page_index import PageIndex


class Retriever(NamedTuple):
    """Without a `name` or a `revision`, those in the index's manifest hold."""

    name: str | None
    revision: str | None
    loader: Loader

    def named(self, manifest: Json) -> tuple[str, str | None]:
        name = self.name or manifest.get("model", "")
        return name, self.revision or (manifest.get("revision") if name == manifest.get("model") else None)

    def config(self, source: Source) -> ChunkedImageConfig:
        try:
            return load_retriever_config(source)
        except OSError as error:
            moved = " If the index's model has moved, name it with --model." * (not self.name)
            raise OSError(f"{error}{moved} {GETTING_A_RETRIEVER}") from error

    def load(self, source: Source) -> ChunkedImageModel:
        return self.loader.load(source, self.loader.dtype_for(self.config(source)))

    def query_vector(self, index: PageIndex, query: str, limits: Limits) -> np.ndarray:
        """The query is checked before the model is loaded."""
        source = at_revision(*self.named(index.manifest))
        context = self.config(source).text_config.max_position_embeddings
        require_same_model(index.folder, index.manifest, source)
        limits.check_characters(query, context)
        require_valid_text(query, "query")
        processor = load_processor(source)
        with warnings.catch_warnings(action="ignore"):  # encoding it warns of a cut
            limits.check_tokens(processor.prepare_queries(query)["input_ids"].shape[1], context, "The query")
        model = self.load(source)
        model.processor = processor
        return model.encode_queries(query)


def update_index(
    folder: Path,
    paths: Sequence[Path],
    retriever: Retriever,
    encoding: Mapping[str, int | None],
    choice: PruningChoice,
    reporter: Reporter,
    elsewhere: tuple[Cluster, Callable[[], Loader]] | None = None,
) -> Json | None:
    """What became of the pages in `paths`. All processes encode; the leader alone writes, and has a result.

    Args:
        elsewhere: A cluster that encodes in their place, and what makes a worker's loader.
    """
    processes, skipped = retriever.loader.processes, set[Skipped]()
    if not processes.leads:
        processes.help_with(_encoder(retriever, folder, {}, []).findings)
        return None

    def skip(found: Skipped) -> None:
        if found not in skipped:  # each process that has a shard of a damaged file finds it so
            reporter.say(f"skipped: {found.reason}")
        skipped.add(found)

    files, stored = find_files(paths, lambda error: skip(Skipped(Path(), 0, str(error)))), _stored_manifest(folder)
    if not files and stored is None:
        raise InputError(f"There is no image or PDF in {', '.join(map(str, paths))}. Check the folder.")
    manifest = _manifest(folder, stored, retriever, encoding, choice)
    with locked(folder):
        if _stored_manifest(folder) != stored:
            raise InputError(f"Another process has just changed the index {folder}. Run the command again.")
        if manifest != stored:
            write_manifest(folder, manifest)
        writer, parts = IndexWriter(folder, manifest), shards(files, elsewhere[0].size if elsewhere else processes.size)
        state = writer.folder, manifest, writer.pages
        if elsewhere:
            findings = elsewhere[0].stream(parts, partial(_worker, elsewhere[1], *state))
        else:
            findings = processes.stream(parts, _encoder(retriever, *state).findings)
        with reporter.progress_bar("indexing", "file" if len(parts) == len(files) else "part", total=len(parts)) as bar:
            for found in findings:
                writer.take(found)
                if isinstance(found, Skipped):
                    skip(found)
                bar.set_postfix(pages=writer.counts.total(), refresh=False)
                bar.update(isinstance(found, ShardDone))
        writer.finish(paths)
    return {"index": str(folder), **writer.counts, "skipped": [one.reason for one in sorted(skipped)]}


def _encoder(retriever: Retriever, folder: Path, manifest: Json, pages: Sequence[Page]) -> PageEncoder:
    """The leader tells the others what the index holds."""
    processes = retriever.loader.processes
    folder, manifest, pages = processes.from_leader(lambda: (folder, manifest, pages))
    source = at_revision(manifest["model"], manifest.get("revision"))
    if not processes.leads:  # on another machine, the same path may hold another model
        require_same_model(folder, manifest, source)
    return PageEncoder(folder, manifest, pages, cache(partial(retriever.load, source)))


def _worker(
    new_loader: Callable[[], Loader], folder: Path, manifest: Json, pages: Sequence[Page]
) -> Callable[[Shard], Iterator[Finding]]:
    require_same_model(folder, manifest, at_revision(manifest["model"], manifest.get("revision")))
    return _encoder(Retriever(None, None, new_loader()), folder, manifest, pages).findings


def _stored_manifest(folder: Path) -> Json | None:
    return read_manifest(folder) if (folder / MANIFEST).exists() else None


def _manifest(
    folder: Path, stored: Json | None, retriever: Retriever, asked: Mapping[str, int | None], choice: PruningChoice
) -> Json:
    """An index keeps its settings: a caller may repeat them, but not change them."""
    name, revision = retriever.named(stored or {})
    if not name:
        raise InputError(f"A new index needs --model, a converted retrieval model. {GETTING_A_RETRIEVER}")
    config = retriever.config(source := at_revision(name, revision))
    if stored is not None:
        require_same_model(folder, stored, source)
        config.pruning = stored["pruning"]
        asked = {name: stored["encoding"][name] if value is None else value for name, value in asked.items()}
    before = config.pruning_settings().to_dict()
    pruning = choice.one(config).to_dict()
    if stored is not None and "auto" in choice.methods:  # an index that skips blank regions goes on so
        pruning["skip_blank"] |= before["skip_blank"]
    settings = {"encoding": asdict(load_processor(source).encoding(**asked)), "pruning": pruning}
    if stored is not None and settings != (own := {"encoding": stored["encoding"], "pruning": before}):
        raise InputError(f"The index {folder} has the settings {own}. Keep to them, or index into a new folder.")
    model = {"model": str(Path(name).resolve()) if Path(name).is_dir() else name}
    model |= {"revision": revision} if revision else {}
    weights = fingerprint(source) if stored is None else stored["fingerprint"]  # that one was checked above
    return {"format": FORMATS["index"], **model, "fingerprint": weights, **settings}
