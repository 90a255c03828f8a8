"""Time leanvlm beside the stock model and other runtimes, from the file to the finished answer."""

import os
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter, sleep
from unittest import mock

from question_sets import add_set_arguments, read_sets
from second_question import messages
from workers import add_peer_arguments, as_scored, peer_answers, peer_commands, started

import leanvlm
from leanvlm.cli import terminal
from leanvlm.evaluation.metrics import METRICS
from leanvlm.evaluation.questions import Question, spread_sample
from leanvlm.runtime.hardware import describe, pick_device
from leanvlm.storage.files import Json
from leanvlm.storage.work_folder import WorkFolder

Answer = Callable[[Sequence[Question]], list[str]]
UNPRUNED = {"method": "none", "tower": {"lossless": True}}
OURS = {  # the settings, and whether OpenVINO may be used
    "leanvlm": (None, True),
    "leanvlm, nothing pruned": (UNPRUNED, True),
    "leanvlm, torch alone": (None, False),
    "leanvlm, torch alone, nothing pruned": (UNPRUNED, False),
}


def own_side(model: str, pruning: Json | None, with_runtime: bool) -> Answer:
    setting = partial(mock.patch.dict, os.environ, LEANVLM_OPENVINO=str(int(with_runtime)))
    with setting():
        engine = leanvlm.Engine(model, pruning, cache_bytes=0)

    def answer(one: Question) -> str:
        with setting():
            return engine.answer(messages(one.image, one.prompt), max_new_tokens=METRICS[one.metric].new_tokens).text

    return lambda questions: [*map(answer, questions)]


def take_turns(answers: dict[str, Answer], question: Question, turn: int) -> dict[str, tuple[str, float]]:
    """Each one's text and seconds. Nobody always runs first."""
    names, results = [*answers], {}
    for name in names[turn % len(names) :] + names[: turn % len(names)]:
        sleep(0.2)  # the last one's threads spin for a while
        start = perf_counter()
        results[name] = answers[name]([question])[0], perf_counter() - start
    return results


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_set_arguments(parser, half="held-out")
    add_peer_arguments(parser)
    parser.add_argument("--timed", type=int, default=2, help="how many questions of each set")
    arguments = parser.parse_args()
    everything = read_sets(arguments.sets, arguments.half, arguments.sample)
    questions, commands = spread_sample(everything, arguments.timed), peer_commands(arguments)
    work, hardware = WorkFolder(arguments.work), describe(pick_device())
    processor = leanvlm.load_processor(arguments.model)
    with ExitStack() as stack:
        answers: dict[str, Answer] = {
            name: partial(peer_answers, stack.enter_context(started(own))) for name, own in commands.items()
        }
        answers |= {name: own_side(arguments.model, *own) for name, own in OURS.items()}
        take_turns(answers, questions[-1], 0)  # to warm up
        rounds = [
            work.value(
                "peers", (hardware, commands, one.image_digest, one.prompt), partial(take_turns, answers, one, turn)
            )
            for turn, one in enumerate(questions)
        ]
    seconds = {name: sum(one[name][1] for one in rounds) / len(rounds) for name in answers}
    texts, rows = {name: [as_scored(processor, one[name][0]) for one in rounds] for name in answers}, []
    for name, own in seconds.items():
        right, same = (
            sum(map(count, questions, texts[name], texts["stock"])) for count in (Question.is_right, Question.agree)
        )
        ratios = seconds["stock"] / own, own / seconds["leanvlm"]
        rows.append([name, str(right), f"{same:.0f}", f"{own:.2f}", *(f"{ratio:.2f}x" for ratio in ratios)])
    print(f"{hardware}; {len(questions)} questions\n")
    print(terminal.markdown_table(["", "Right", "As stock", "Seconds", "Speed-up", "Time over leanvlm's"], rows))


if __name__ == "__main__":
    main()
