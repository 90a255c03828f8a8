"""Score and time other runtimes beside leanvlm, from the file to the finished answer, question by question."""

import json
import shlex
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from time import perf_counter

from second_question import messages

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.evaluator import Evaluator
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, read_questions, spread_sample
from leanvlm.runtime.hardware import describe, device_of, dtype_name

Answer = Callable[[Question], str]
BASELINE = "leanvlm int8"


def own_answer(engine: leanvlm.Engine, question: Question) -> str:
    tokens = METRICS[question.metric].new_tokens
    return engine.answer(messages(question.image, question.prompt), max_new_tokens=tokens).text


def peer_answer(worker: Popen[str], question: Question) -> str:
    assert worker.stdin and worker.stdout
    request = str(question.image.resolve()), question.prompt, METRICS[question.metric].new_tokens
    print(json.dumps(request), file=worker.stdin, flush=True)
    if not (line := worker.stdout.readline()):
        raise SystemExit(f"{worker.args!r} ended without an answer. Its error is above.")
    return json.loads(line)


def take_turns(answers: dict[str, Answer], question: Question, turn: int) -> dict[str, tuple[str, float]]:
    """Each one's text and seconds. Nobody always runs first."""
    names, results = [*answers], {}
    for name in names[turn % len(names) :] + names[: turn % len(names)]:
        start = perf_counter()
        results[name] = answers[name](question), perf_counter() - start
    return results


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="+", type=Path)
    parser.add_argument(
        "--peer", nargs=2, action="append", required=True, metavar=("NAME", "COMMAND"), help="starts a peer_worker.py"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--sample", type=int, default=10, help="how many questions of each file")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), help="as for leanvlm eval")
    arguments = parser.parse_args()
    questions = spread_sample(read_questions(arguments.questions), arguments.sample)
    plain = leanvlm.Engine(arguments.model, cache_bytes=0)
    evaluator = Evaluator.for_questions(plain, questions, arguments.work, None, terminal)
    stock = [reply["text"] for reply in evaluator.replies([evaluator.stock], questions)["stock"]]
    int8 = leanvlm.Engine(plain.model, processor=plain.processor, quantize="int8", cache_bytes=0)
    answers: dict[str, Answer] = {BASELINE: partial(own_answer, int8), "leanvlm": partial(own_answer, plain)}
    with ExitStack() as stack:
        for name, command in arguments.peer:
            worker = stack.enter_context(Popen(shlex.split(command), stdin=PIPE, stdout=PIPE, text=True))
            answers[name] = partial(peer_answer, worker)
        take_turns(answers, questions[-1], 0)  # to warm up
        rounds = [
            evaluator.work.value(
                "peers",
                (evaluator.setup, plain.pruning.to_dict(), arguments.peer, one.image_digest, one.prompt),
                partial(take_turns, answers, one, turn),
            )
            for turn, one in enumerate(evaluator.progress(questions, "timing"))
        ]
    totals = {name: sum(one[name][1] for one in rounds) for name in answers}
    rows = [["stock", str(sum(map(Question.is_right, questions, stock, stock))), "-", "-", "-"]]
    for name, total in totals.items():
        texts = [one[name][0] for one in rounds]
        right, same = (
            sum(map(Question.is_right, questions, texts, stock)),
            sum(map(Question.agree, questions, texts, stock)),
        )
        rows.append([name, str(right), f"{same:.0f}", f"{total / len(rounds):.2f}", f"{total / totals[BASELINE]:.2f}x"])
    print(f"{describe(device_of(plain.model))}; {dtype_name(plain.dtype)}; {len(questions)} questions\n")
    print(terminal.markdown_table(["", "Right", "As stock", "Seconds", f"Time over {BASELINE}'s"], rows))


if __name__ == "__main__":
    main()
