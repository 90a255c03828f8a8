"""Starting a peer_worker.py, and putting questions to it."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, Popen

from transformers import ProcessorMixin

from leanvlm.evaluation.evaluator import scored_text
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question
from leanvlm.runtime.hardware import dtype_name, pick_device, pick_dtype


def add_peer_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help="starts a peer_worker.py"
    )
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="as for leanvlm eval")


def peer_commands(arguments: Namespace) -> dict[str, list[str]]:
    """The stock model is always one of them, in the dtype that is fastest on this CPU."""
    dtype = dtype_name(pick_dtype(pick_device("cpu"), None))
    stock = [sys.executable, str(Path(__file__).with_name("peer_worker.py")), "stock", arguments.model]
    return {"stock": [*stock, "--dtype", dtype]} | {name: shlex.split(command) for name, command in arguments.peer}


def started(command: Sequence[str]) -> Popen[str]:
    """It has loaded its model."""
    worker = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
    _next_line(worker)
    return worker


def peer_answers(worker: Popen[str], questions: Sequence[Question], tokens: int | None = None) -> list[str]:
    requests = [(str(one.image.resolve()), one.prompt, tokens or METRICS[one.metric].new_tokens) for one in questions]
    print(json.dumps(requests), file=worker.stdin, flush=True)
    return _next_line(worker)


def _next_line(worker: Popen[str]) -> list[str]:
    if not (worker.stdout and (line := worker.stdout.readline())):
        raise SystemExit(f"{worker.args!r} ended without an answer. Its error is above.")
    return json.loads(line)


def as_scored(processor: ProcessorMixin, text: str) -> str:
    return scored_text(processor, processor.tokenizer(text, add_special_tokens=False).input_ids)
