"""`leanvlm ask` with many answers: to a file of requests, or about each page of documents."""

import json
import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from leanvlm.utils.checks import InputError

from ..batch.answer_file import holds_answers
from ..batch.document_files import DOCTAGS_PROMPT, DocumentFiles
from ..batch.documents import find_documents, is_pattern, page_rows
from ..batch.request import files_in
from ..batch.request_file import read_requests
from ..batch.runs import Run
from ..batch.table import Row, Table
from ..batch.table_file import DELIMITERS, Output, TableFile
from ..defaults import BATCH_SIZE, DOCUMENT_SUFFIXES
from ..engine.engine import Engine
from ..engine.messages import with_question, with_system
from ..runtime.cluster import Cluster
from ..runtime.processes import ProcessGroup
from ..storage.files import Json, require_apart
from . import terminal
from .asking import chosen_defaults
from .loading_flags import chosen_engine, pruning_choice
from .options import SOME_FAILED
from .terminal import emit, one_line


def answer_batch(arguments: Namespace, processes: ProcessGroup, cluster: Cluster | None) -> int:
    defaults, out = chosen_defaults(arguments), arguments.out
    read = partial(read_requests, arguments.batch, defaults, arguments.image_folder, arguments.model)
    requests = read() if processes.leads else []
    _require_apart(arguments, chain(files_in(defaults.history), *(files_in(one.dialogue) for one in requests)))
    run = _run(arguments, processes, cluster)
    _require_system_prompt(run.engine, defaults.system)
    if out.suffix.lower() in DELIMITERS and not holds_answers(out):
        rows = [Row({"id": one.id, "question": one.question}, [one]) for one in requests]
        run.to_table(Table(rows), TableFile(out, arguments.delimiter), keeps_limit=True)
    else:
        run.to_file(requests, out)
    return _summary(run, arguments, len(requests))


def answer_documents(
    words: Sequence[str], arguments: Namespace, processes: ProcessGroup, cluster: Cluster | None
) -> int:
    defaults = chosen_defaults(arguments)
    questions = arguments.questions or [DOCTAGS_PROMPT if arguments.question is None else arguments.question]
    if len({*questions}) < len(questions):
        raise InputError("A --question is given twice. Give each once.")
    out = _output(words, arguments)
    documents = find_documents(words, arguments.pages, out.own_files if out else ()) if processes.leads else []
    if out:
        _require_apart(arguments, [*files_in(defaults.history), *(one.source for one in documents)])
    run = _run(arguments, processes, cluster)
    if arguments.question is None and not arguments.questions:
        _require_doctags(run.engine)
    for question in questions:
        run.engine.check_question(question)
    _require_system_prompt(run.engine, defaults.system)
    limit = arguments.max_new_tokens or defaults.options.max_new_tokens
    table = Table(page_rows(documents, questions, defaults, arguments.per == "file", limit), questions)
    if out is None:
        run.to_listener(table, partial(_print_row, as_json=arguments.json, is_named=len(table.rows) > 1))
        return _status(run)
    run.to_table(table, out)
    folder = out.folder if isinstance(out, DocumentFiles) else None
    return _summary(run, arguments, len(table.requests), folder)


def _output(words: Sequence[str], arguments: Namespace) -> Output | None:
    if not writes_documents(arguments):
        return TableFile(arguments.out, arguments.delimiter) if arguments.out else None
    if len(arguments.questions) > 1 or arguments.per == "file" or arguments.schema:
        raise InputError("A document is made of one plain answer for each page. For more, write a table such as .csv.")
    return DocumentFiles(arguments.out, len(words) > 1 or is_pattern(words[0]) or os.path.isdir(words[0]))  # noqa: PTH112


def writes_documents(arguments: Namespace) -> bool:
    return bool(arguments.out) and not arguments.batch and arguments.out.suffix.lower() in DOCUMENT_SUFFIXES


def _require_doctags(engine: Engine) -> None:
    if "<doctag>" not in engine.processor.tokenizer.get_added_vocab():
        raise InputError(
            "This model writes no DocTags, and so has no usual prompt for documents. "
            "Add --model ibm-granite/granite-docling-258M, or give a prompt after the files."
        )


def _require_system_prompt(engine: Engine, system: str | None) -> None:
    """Refuse once what would fail every request."""
    if system:
        engine.checked(with_question(with_system((), system), (), "?"))


def _run(arguments: Namespace, processes: ProcessGroup, cluster: Cluster | None) -> Run:
    engine, size = chosen_engine(arguments, processes), arguments.batch_size or BATCH_SIZE
    return Run(engine, size, terminal, cluster, partial(chosen_engine, arguments, pruning=engine.pruning))


def _require_apart(arguments: Namespace, media: Iterable[str | Path]) -> None:
    flagged = filter(None, (arguments.batch, arguments.messages, arguments.schema))
    require_apart(arguments.out, "--out", chain(flagged, pruning_choice(arguments).files, media))


def _print_row(row: Row, record: Json, as_json: bool, is_named: bool) -> None:
    """Errors have gone to stderr."""
    if as_json:
        return emit(json.dumps(record))
    if is_named:
        emit(f"==> {one_line(row.requests[0].place)} <==")
    for answer in record.get("answers", [record]):
        if "answer" in answer:
            emit((f"{one_line(answer['question'])}\t" if "question" in answer else "") + answer["answer"])
    return None


def _summary(run: Run, arguments: Namespace, count: int, folder: Path | None = None) -> int:
    if run.processes.leads:
        result = {"out": str(folder or arguments.out), "requests": count, **run.counts}
        summary = "{out}: {answered} answered, {earlier} answered earlier, {failed} failed".format(**result)
        summary += f"; {run.counts['unfinished']} answers are unfinished JSON" * bool(run.counts["unfinished"])
        emit(json.dumps(result) if arguments.json else one_line(summary))
    return _status(run)


def _status(run: Run) -> int:
    return SOME_FAILED if run.counts["failed"] or run.counts["unfinished"] else 0
