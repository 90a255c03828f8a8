"""`leanvlm eval`: scoring, and its tables."""

import json
from argparse import Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from leanvlm.conversions.loading import load_config
from leanvlm.models.pruning.settings import NoPruning

from ..evaluation.evaluator import Evaluator
from ..evaluation.questions import Question, read_questions, spread_sample
from ..evaluation.scoreboard import plot_scores, require_plottable, scoreboard
from ..evaluation.tuning import baselines
from ..files import Json, require_apart
from ..processes import ProcessGroup, process_group
from ..pruning_files import named_settings
from . import terminal
from .loading_flags import chosen_engine, chosen_source, pruning_choice
from .terminal import emit, markdown_table, one_line, share_cell, speedup_cell


def chosen_questions(arguments: Namespace, output: Path | None, flag: str) -> list[Question]:
    """`output` is the file that `flag` names, which must be none of the inputs."""
    questions = read_questions(arguments.questions, arguments.image_folder, arguments.metric)
    if output:
        images = (question.image for question in questions)
        require_apart(output, flag, [*arguments.questions, *pruning_choice(arguments).files, *images])
    if arguments.sample:
        sample = set(spread_sample(questions, arguments.sample))
        questions = [question for question in questions if question in sample]
    return questions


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
        raise ValueError("The plot shows time, and --timed 0 measures none. Raise it, or leave out --plot.")
    if arguments.plot:
        require_plottable(arguments.plot)
    config = load_config(chosen_source(arguments))
    named = named_settings(config, pruning_choice(arguments).several(config) or baselines(config))
    evaluator = chosen_evaluator(arguments, questions, processes)
    candidates = [evaluator.stock]
    for (name, settings), quantize in product(named.items(), dict.fromkeys(arguments.quantize or ["none"])):
        candidates.append(evaluator.candidate(name if quantize == "none" else f"{name} {quantize}", settings, quantize))
    replies = evaluator.replies(candidates, questions)
    timed = spread_sample(questions, arguments.timed)
    results = scoreboard(questions, replies, timed, evaluator.times(candidates, timed))
    if not processes.leads:
        return
    report = {
        **evaluator.summary(questions),
        "max_new_tokens": max(evaluator.decoding(question)["max_new_tokens"] for question in questions),
        "pruning": {one.name: one.settings.to_dict() for one in candidates if one.settings},
        "results": results,
        "replies": [
            {"id": one.id, "set": one.group, "replies": {name: own[index]["text"] for name, own in replies.items()}}
            for index, one in enumerate(questions)
        ],
    }
    try:
        emit(json.dumps(report) if arguments.json else format_report(report))
    finally:  # also if nobody reads the table
        if arguments.plot:
            plot_scores(results, f"{one_line(Path(arguments.model).name)}, {len(questions)} questions", arguments.plot)


def format_report(report: Json) -> str:
    results = report["results"]
    lines = [
        one_line("{model}; {hardware}; {dtype}".format(**report)),
        "{questions} questions, {timed} of them timed. In brackets: a share's paired 95% interval, and a speed-up's "
        "range over the questions.".format(**results[0]),
    ]
    if report["without_answers"]:
        lines.append(f"{report['without_answers']} have no answers, and count as right if they agree with stock.")
    lines += ["", _table(results)]
    for group in results[0]["sets"] if len(results[0]["sets"]) > 1 else ():
        own = [{"name": one["name"], **one["sets"][group]} for one in results]
        lines += ["", f"{one_line(group)}:", "", _table(own)]
    return "\n".join(lines)


def _table(results: list[Json]) -> str:
    header = ["Settings", "Right", "Score", "Share of stock", "Agreement", "Seconds", "Speed-up", "Cache, MB"]
    body = [
        [
            one["name"],
            f"{one['right']}/{one['questions']}",
            f"{one['score']:.1%}",
            share_cell(one["share"] if index else None),
            f"{one['agreement']:.0%}",
            "-" if one["seconds"] is None else f"{one['seconds']:.2f}",
            speedup_cell(one["speedup"] if index else None),
            f"{one['cache_bytes'] / 1e6:.1f}",
        ]
        for index, one in enumerate(results)
    ]
    return markdown_table(header, body)
