"""`leanvlm eval`, and the steps that it shares with `tune`."""

import json
from argparse import Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from leanvlm.conversions.loading import load_config
from leanvlm.models.pruning.settings import NoPruning
from leanvlm.utils.checks import InputError

from ..evaluation.evaluator import Evaluator
from ..evaluation.folder_questions import folder_questions
from ..evaluation.forecast import duration, sample_size_notice, seconds_left
from ..evaluation.questions import Question, by_image, read_questions, spread_sample
from ..evaluation.scoreboard import plot_scores, require_plottable, scoreboard
from ..evaluation.timing import Candidate
from ..evaluation.tuning import baselines
from ..runtime.processes import ProcessGroup, process_group
from ..runtime.pruning_choice import named_settings
from ..storage.files import Json, require_apart
from . import terminal
from .eval_report import format_report
from .loading_flags import chosen_engine, chosen_source, pruning_choice
from .terminal import emit, one_line, say

LONG_SECONDS = 600


def chosen_questions(arguments: Namespace, output: Path | None, flag: str) -> list[Question]:
    """`output` is the file that `flag` names, which must be none of the inputs."""
    if not 0 < arguments.quality <= 1:
        raise InputError(f"--quality must be a share above 0 and at most 1, such as 0.98; got {arguments.quality}.")
    if not arguments.question:
        questions = read_questions(arguments.questions, arguments.image_folder, arguments.metric)
    elif arguments.image_folder:
        raise InputError("--image-folder is for files of questions. With --question, give the folder itself.")
    else:
        questions = folder_questions(arguments.questions, arguments.question, arguments.metric)
    if output:
        images = (question.image for question in questions)
        require_apart(output, flag, [*arguments.questions, *pruning_choice(arguments).files, *images])
    if arguments.sample:
        sample = set(spread_sample(questions, arguments.sample))
        questions = [question for question in questions if question in sample]
    for question, *_ in by_image(questions) if arguments.question else ():
        question.read_image()  # a damaged one is found before the model loads
    return questions


def say_duration(
    evaluator: Evaluator, candidates: Sequence[Candidate], questions: Sequence[Question], timed: int, bound: str = ""
) -> None:
    def estimate() -> None:
        if (seconds := seconds_left(evaluator, candidates, questions, timed)) is None:
            say("All replies are stored already.")
        else:
            advice = " It resumes if you stop it, and --sample N makes it shorter." if seconds > LONG_SECONDS else ""
            say(f"By the first image, this will take {bound}about {duration(seconds)}.{advice}")

    evaluator.processes.from_leader(estimate)


def chosen_evaluator(arguments: Namespace, questions: Sequence[Question], processes: ProcessGroup) -> Evaluator:
    unquantized = Namespace(**vars(arguments) | {"quantize": None})  # each candidate is quantized or not
    engine = chosen_engine(unquantized, processes, NoPruning())
    return Evaluator.for_questions(engine, questions, arguments.work, arguments.max_new_tokens, terminal)


def run(arguments: Namespace) -> None:
    with process_group() as processes:
        _evaluate(arguments, processes)


def _evaluate(arguments: Namespace, processes: ProcessGroup) -> None:
    questions = processes.from_leader(lambda: chosen_questions(arguments, arguments.plot, "--plot"))
    if arguments.plot and not arguments.timed:
        raise InputError("The plot shows time, and --timed 0 measures none. Raise it, or leave out --plot.")
    if arguments.plot:
        require_plottable(arguments.plot)
    config = load_config(chosen_source(arguments))
    named = named_settings(config, pruning_choice(arguments).several(config) or baselines(config))
    evaluator = chosen_evaluator(arguments, questions, processes)
    if processes.leads:
        say(sample_size_notice(len(questions), arguments.quality))
    candidates = [evaluator.stock]
    for (name, settings), quantize in product(named.items(), dict.fromkeys(arguments.quantize or [None])):
        candidates.append(evaluator.candidate(f"{name} int8" if quantize == "int8" else name, settings, quantize))
    timed = spread_sample(questions, arguments.timed)
    say_duration(evaluator, candidates, questions, len(timed))
    replies = evaluator.replies(candidates, questions)
    results = scoreboard(questions, replies, timed, evaluator.times(candidates, timed))
    if not processes.leads:
        return
    report = {
        **evaluator.summary(questions),
        "max_new_tokens": max(evaluator.decoding(question)["max_new_tokens"] for question in questions),
        "pruning": {one.name: one.settings.to_dict() for one in candidates if one.settings},
        "quantized": [one.name for one in candidates if one.quantize != "none"],
        "results": results,
        "replies": [
            _replies_on(one, {name: own[index]["text"] for name, own in replies.items()})
            for index, one in enumerate(questions)
        ],
    }
    try:
        emit(json.dumps(report) if arguments.json else format_report(report))
    finally:  # also if nobody reads the table
        if arguments.plot:
            plot_scores(results, f"{one_line(Path(arguments.model).name)}, {len(questions)} questions", arguments.plot)


def _replies_on(question: Question, texts: dict[str, str]) -> Json:
    agreement = {name: float(question.agree(text, texts["stock"])) for name, text in texts.items()}
    names = {"id": question.id, "set": question.group}
    return names | {"answers": question.answers, "replies": texts, "agreement": agreement}
