"""`leanvlm search`: the table of hits, and their pictures."""

import json
from argparse import Namespace
from pathlib import Path

from leanvlm.utils.checks import InputError

from ..retrieval.page_index import Hit, PageIndex, file_of
from ..retrieval.retriever import Retriever
from ..storage.files import PICTURE_FORMATS, require_apart, require_writable
from ..storage.staging import staged
from .loading_flags import chosen_limits, chosen_loader
from .terminal import emit, markdown_table, say


def run(arguments: Namespace) -> None:
    if not arguments.query.strip():
        raise InputError("The query is empty. Say what you are looking for.")
    index = PageIndex.open(arguments.index)
    retriever = Retriever(arguments.model, arguments.revision, chosen_loader(arguments))
    hits = index.search(retriever.query_vector(index, arguments.query, chosen_limits(arguments)), arguments.top)
    rows = [{name: value for name, value in hit._asdict().items() if name != "file_digest"} for hit in hits]
    if arguments.json:
        emit(json.dumps({"query": arguments.query, "hits": rows}, default=str))
    else:
        cells = [[f"{hit.score:.3f}", str(hit.file), str(hit.page), ", ".join(map(str, hit.box))] for hit in hits]
        emit(markdown_table(["Score", "File", "Page", "Left, top, right, bottom"], cells))
    if arguments.draw is not None:
        _draw_all(index, hits, arguments.draw)


def _draw_all(index: PageIndex, hits: list[Hit], out: Path) -> None:
    """A page that cannot be drawn is reported after the others are."""
    is_file = out.suffix.lower() in PICTURE_FORMATS
    targets = [out] if is_file else [out / f"hit-{rank + 1}.png" for rank in range(len(hits))]
    indexed, faults = {file_of(index.folder, page) for page in index.pages}, []
    for target in targets:
        require_apart(target, "place to --draw", indexed, "indexed page")
        require_writable(target)
    for hit, target in zip(hits, targets, strict=False):
        try:
            image = hit.draw()
            with staged(target) as partial:
                image.save(partial)
            say(f"wrote {target}")
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(" ".join(dict.fromkeys(faults)))
