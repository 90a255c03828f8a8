"""`ask --batch`: answer a file of requests, in one process or several."""

import json
from argparse import Namespace
from collections import Counter
from itertools import chain
from typing import Any

from ..answering.answer_file import AnswerFile, opened_answers
from ..answering.batching import BatchRunner, like_sized
from ..answering.request_file import read_requests, short_digest
from ..checkpoints import identity
from ..files import require_apart
from ..hardware import dtype_name
from ..processes import Team
from .asking import Asking
from .options import SOME_FAILED, progress_bar, pruning_files
from .terminal import emit, one_line, say

BATCH_SIZE = 8


def answer_batch(arguments: Namespace, team: Team) -> int:
    requests = read_requests(arguments.batch) if team.leads else []
    named = (file for request in requests for file in request.files)
    require_apart(arguments.out, "--out", chain([arguments.batch], pruning_files(arguments), named))
    asking = Asking.from_flags(arguments, team)
    setup = _setup(asking)
    team.require_alike(setup)
    runner = BatchRunner(asking.answerer, asking.load_model, arguments.batch_size or BATCH_SIZE)
    if not team.leads:
        team.help_with(runner.answer)
        return 0
    with opened_answers(arguments.out, requests, setup) as answers:
        if answers.set_aside:
            say(f"{answers.set_aside} answers fit no request now, and are kept in {answers.unused_path}")
        counts = _answer_the_rest(answers, runner, team)
        answers.finish()
    result = {"out": str(arguments.out), "requests": len(requests), **counts}
    summary = "{out}: {answered} answered, {earlier} answered earlier, {failed} failed".format(**result)
    emit(json.dumps(result) if arguments.json else one_line(summary))
    return SOME_FAILED if counts["failed"] else 0


def _setup(asking: Asking) -> dict[str, Any]:
    """All that an answer depends on beside its request."""
    answerer = asking.answerer
    return {
        "model": identity(asking.loader.source)[:16],
        "pruning": short_digest(asking.settings.to_dict()),
        "dtype": dtype_name(asking.loader.dtype),
        "max_new_tokens": answerer.max_new_tokens,
        **({"frames": answerer.frames} if answerer.config.watches else {}),
    }


def _answer_the_rest(answers: AnswerFile, runner: BatchRunner, team: Team) -> Counter[str]:
    counts = Counter(answered=0, earlier=len(answers.answered), failed=0)
    rest = [request for request in answers.requests if request.number not in answers.answered]
    with progress_bar("answering", "request", total=len(answers.requests), initial=counts["earlier"]) as bar:
        for outcomes in team.stream(like_sized(rest, runner.size), runner.answer):
            answers.append(outcomes)
            for outcome in outcomes.values():
                counts["failed" if "error" in outcome else "answered"] += 1
                if "error" in outcome:
                    say(f"failed: {outcome['error']}")
            bar.update(len(outcomes))
    return counts
