"""Find the pages of an index, and the band of each, that fit a query best."""

import json
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from PIL import ImageDraw

from ..conversions.hub_source import Source
from ..conversions.loading import load_processor
from ..files import digest_of, require_apart, require_writable, staged_file
from ..processors.control_tokens import require_valid_text
from ..retrieval.indexing import require_same_model
from ..retrieval.page_files import open_pages
from ..retrieval.page_index import Hit, PageIndex, file_of
from .index import load_retriever, named_model, retriever_config
from .limit_flags import add_limit_flags, chosen_limits, pixel_limit
from .loading_flags import add_loading_flags, at_revision
from .options import positive_integer
from .show import FORMATS
from .tables import markdown_table
from .terminal import emit, say

MARK = (213, 94, 0)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("index", type=Path, metavar="INDEX", help="from leanvlm index")
    parser.add_argument("query", metavar="QUERY", help="in quotes")
    parser.add_argument("--top", type=positive_integer, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    parser.add_argument(
        "--draw",
        type=Path,
        nargs="?",
        const=Path("hits"),
        metavar="PATH",
        help="mark each hit on its page, in this folder (default: hits); or the best one, in this image file",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_limit_flags(parser, "image_pixels", "prompt_tokens")


def run(arguments: Namespace) -> None:
    if not arguments.query.strip():
        raise ValueError("The query is empty. Say what you are looking for.")
    index = PageIndex.open(arguments.index)
    source = at_revision(*named_model(arguments, index.manifest))
    context = retriever_config(source, is_remembered=not arguments.model).text_config.max_position_embeddings
    require_same_model(arguments.index, index.manifest, source)
    hits = index.search(_query_vector(source, context, arguments), arguments.top)
    rows = [{name: value for name, value in hit._asdict().items() if name != "file_digest"} for hit in hits]
    if arguments.json:
        emit(json.dumps({"query": arguments.query, "hits": rows}, default=str))
    else:
        cells = [[f"{hit.score:.3f}", str(hit.file), str(hit.page), ", ".join(map(str, hit.box))] for hit in hits]
        emit(markdown_table(["Score", "File", "Page", "Left, top, right, bottom"], cells))
    if arguments.draw is not None:
        with pixel_limit(arguments):
            _draw_all(index, hits, arguments.draw)


def _draw_all(index: PageIndex, hits: list[Hit], out: Path) -> None:
    """A page that cannot be drawn is reported after the others are."""
    targets = [out] if out.suffix.lower() in FORMATS else [out / f"hit-{rank + 1}.png" for rank in range(len(hits))]
    indexed, faults = {file_of(index.folder, page) for page in index.pages}, []
    for target in targets:
        require_apart(target, "place to --draw", indexed, "indexed page")
        require_writable(target)
    for hit, target in zip(hits, targets, strict=False):
        try:
            _draw(hit, target)
        except ValueError as error:
            faults.append(str(error))
    if faults:
        raise ValueError(" ".join(dict.fromkeys(faults)))


def _query_vector(source: Source, context: int, arguments: Namespace) -> Any:
    limits, query = chosen_limits(arguments), arguments.query
    limits.check_characters(query, context)
    require_valid_text(query, "query")
    processor = load_processor(source)
    with warnings.catch_warnings(action="ignore"):  # encoding it warns of a cut
        limits.check_tokens(processor.prepare_queries(query)["input_ids"].shape[1], context, "The query")
    model = load_retriever(source, arguments)
    model.processor = processor
    return model.encode_queries(query)


def _draw(hit: Hit, target: Path) -> None:
    if digest_of(hit.file) != hit.file_digest:
        raise ValueError(f"{hit.file} has changed since it was indexed, so the band cannot be drawn. Index it again.")
    with open_pages(hit.file) as pages:
        image = pages.read(hit.page).copy()
    left, top, right, bottom = hit.box
    ImageDraw.Draw(image, "RGBA").rectangle((left, top, right - 1, bottom - 1), (*MARK, 40), MARK, 1 + right // 300)
    with staged_file(target) as partial:
        image.save(partial)
    say(f"wrote {target}")
