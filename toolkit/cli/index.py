"""`leanvlm index`: updating an index."""

import json
from argparse import Namespace
from functools import partial

from ..retrieval.retriever import Retriever, update_index
from ..runtime.cluster import ray_cluster
from ..runtime.processes import process_group
from . import terminal
from .command_flags import ENCODING
from .loading_flags import chosen_loader, pruning_choice
from .options import SOME_FAILED
from .terminal import emit, one_line


def run(arguments: Namespace) -> int:
    with process_group() as processes, ray_cluster(arguments.ray, arguments.device, processes.size) as cluster:
        retriever = Retriever(arguments.model, arguments.revision, chosen_loader(arguments, processes))
        encoding = {name: getattr(arguments, name) for name in ENCODING}
        choice = pruning_choice(arguments)
        elsewhere = None if cluster is None else (cluster, partial(chosen_loader, arguments))
        result = update_index(arguments.out, arguments.pages, retriever, encoding, choice, terminal, elsewhere)
    if result is None:
        return 0
    summary = "{index}: {encoded} pages encoded, {unchanged} unchanged, {removed} removed".format(**result)
    emit(json.dumps(result) if arguments.json else f"{one_line(summary)}; {len(result['skipped'])} skipped")
    return SOME_FAILED if result["skipped"] else 0
