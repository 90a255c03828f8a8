"""Find the pages of an index, and the band of each, that fit a query best."""

import json
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from PIL import ImageDraw

from ..conversions.hub_source import Source
from ..conversions.loading import load_processor, load_retriever_config
from ..files import digest_of, require_writable, staged_file
from ..processors.control_tokens import require_valid_text
from ..retrieval.indexing import require_same_model
from ..retrieval.page_files import open_pages
from ..retrieval.page_index import Hit, PageIndex, file_of
from .index import load_retriever, named_model
from .limit_flags import add_limit_flags, chosen_limits, pixel_limit
from .loading_flags import add_loading_flags, at_revision
from .options import positive_integer, say
from .show import FORMATS
from .tables import markdown_table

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
    try:
        context = load_retriever_config(source).text_config.max_position_embeddings
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} If the index's model has moved, name it with --model.") from error
    require_same_model(arguments.index, index.manifest, source)
    hits = index.search(_query_vector(source, context, arguments), arguments.top)
    rows = [{name: value for name, value in hit._asdict().items() if name != "file_digest"} for hit in hits]
    if arguments.json:
        print(json.dumps({"query": arguments.query, "hits": rows}, default=str))
    else:
        cells = [[f"{hit.score:.3f}", str(hit.file), str(hit.page), ", ".join(map(str, hit.box))] for hit in hits]
        print(markdown_table(["Score", "File", "Page", "Left, top, right, bottom"], cells))
    if (out := arguments.draw) is not None:
        targets = [out] if out.suffix.lower() in FORMATS else [out / f"hit-{rank + 1}.png" for rank in range(len(hits))]
        if indexed := {target.resolve() for target in targets} & {file_of(index.folder, page) for page in index.pages}:
            raise ValueError(f"Drawing would replace the indexed page {indexed.pop()}. Give another place to --draw.")
        with pixel_limit(arguments):
            for hit, target in zip(hits, targets, strict=False):
                _draw(hit, target)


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
    require_writable(target)
    with open_pages(hit.file) as pages:
        image = pages.read(hit.page).copy()
    left, top, right, bottom = hit.box
    ImageDraw.Draw(image, "RGBA").rectangle((left, top, right - 1, bottom - 1), (*MARK, 40), MARK, 1 + right // 300)
    with staged_file(target) as partial:
        image.save(partial)
    say(f"wrote {target}")
