"""Score and time several settings beside the stock model, on your own questions."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..conversions.loading import load_config, own_or_auto
from ..evaluation.naming import named_settings
from ..evaluation.questions import spread_sample
from ..evaluation.score_plot import plot_scores, require_plottable
from ..evaluation.scoreboard import scoreboard
from ..hardware import describe, device_of
from ..processes import Team, joined_team
from .examining import add_examining_flags, chosen_questions, make_examiner
from .limit_flags import pixel_limit
from .loading_flags import chosen_source
from .options import listed_settings, whole_number
from .tables import markdown_table, share_cell, speedup_cell
from .terminal import emit, one_line

BASELINES = ({"method": "downscale", "tiles": 2}, {"method": "downscale", "tiles": 1})


def add_flags(parser: ArgumentParser) -> None:
    add_examining_flags(parser)
    parser.add_argument(
        "--timed",
        type=whole_number,
        default=5,
        metavar="N",
        help="questions of each file to time (default: %(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw score against time, as .png, .svg or .pdf")


def run(arguments: Namespace) -> None:
    with pixel_limit(arguments), joined_team() as team:
        _evaluate(arguments, team)


def _evaluate(arguments: Namespace, team: Team) -> None:
    questions = team.from_leader(lambda: chosen_questions(arguments, arguments.plot, "--plot"))
    if arguments.plot and not arguments.timed:
        raise ValueError("The plot shows time, and --timed 0 measures none. Raise it, or leave out --plot.")
    if arguments.plot:
        require_plottable(arguments.plot)
    config = load_config(chosen_source(arguments))
    settings = listed_settings(config, arguments) or [
        config.pruning_settings(values) for values in (own_or_auto(config), *(BASELINES if config.tiled else ()))
    ]
    named = named_settings(config, settings)
    examiner = make_examiner(arguments, config, questions, team)
    contenders = [examiner.stock, *(examiner.contender(name, one) for name, one in named.items())]
    replies = examiner.replies(contenders, questions)
    timed = spread_sample(questions, arguments.timed)
    results = scoreboard(questions, replies, timed, examiner.times(contenders, timed))
    if not team.leads:
        return
    report = {
        **examiner.setup,
        "hardware": describe(device_of(examiner.model)),
        "max_new_tokens": max(examiner.decoding(question)["max_new_tokens"] or 0 for question in questions),
        "without_answers": sum(not question.answers for question in questions),
        "pruning": {name: one.to_dict() for name, one in named.items()},
        "results": results,
        "replies": [
            {
                "id": question.id,
                "set": question.group,
                "replies": {name: own[index]["text"] for name, own in replies.items()},
            }
            for index, question in enumerate(questions)
        ],
    }
    try:
        emit(json.dumps(report) if arguments.json else format_report(report))
    finally:  # also if nobody reads the table
        if arguments.plot:
            plot_scores(results, f"{one_line(Path(arguments.model).name)}, {len(questions)} questions", arguments.plot)


def format_report(report: dict[str, Any]) -> str:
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
        lines += [
            "",
            f"{one_line(group)}:",
            "",
            _table([{"name": one["name"], **one["sets"][group]} for one in results]),
        ]
    return "\n".join(lines)


def _table(results: list[dict[str, Any]]) -> str:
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
