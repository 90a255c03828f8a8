"""Find the fastest settings that keep a share of the stock model's score on your own questions."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..conversions.loading import load_config
from ..evaluation import tuning
from ..evaluation.naming import named_settings
from ..files import require_writable
from ..hardware import describe, device_of
from ..processes import Team, joined_team
from ..pruning_files import read_pruning, write_pruning
from .examining import add_examining_flags, chosen_questions, make_examiner
from .limit_flags import pixel_limit
from .loading_flags import chosen_source
from .options import listed_settings, positive_integer
from .tables import markdown_table, share_cell, speedup_cell
from .terminal import emit, one_line

VERDICTS = {
    tuning.CONFIRMED: "{questions} questions that were not searched on confirm that it keeps {quality:.1%}.",
    tuning.TOO_FEW: (
        "The {questions} questions that were not searched on are too few to tell whether it keeps {quality:.1%}: they "
        "give {share}. Add questions, or lower --quality."
    ),
}


def add_flags(parser: ArgumentParser) -> None:
    add_examining_flags(parser)
    parser.add_argument("--quality", type=float, default=0.98, metavar="SHARE", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("pruning.json"), metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--timed",
        type=positive_integer,
        default=3,
        metavar="N",
        help="questions of each file to time (default: %(default)s)",
    )


def run(arguments: Namespace) -> None:
    with pixel_limit(arguments), joined_team() as team:
        _tune(arguments, team)


def _tune(arguments: Namespace, team: Team) -> None:
    if not 0 < arguments.quality <= 1:
        raise ValueError(f"--quality must be a share above 0 and at most 1, such as 0.98; got {arguments.quality}.")
    questions = team.from_leader(lambda: chosen_questions(arguments, arguments.out, "--out"))
    tuning.split_questions(questions)
    _require_replaceable(arguments.out)
    config = load_config(chosen_source(arguments))
    named = named_settings(config, listed_settings(config, arguments) or tuning.usual_candidates(config))
    examiner = make_examiner(arguments, config, questions, team)
    candidates = [examiner.contender(name, one) for name, one in named.items()]
    tuned = tuning.tune(examiner, candidates, questions, arguments.quality, arguments.timed)
    if not team.leads:
        return
    found = {
        **examiner.setup,
        "hardware": describe(device_of(examiner.model)),
        "quality": arguments.quality,
        "without_answers": sum(not question.answers for question in questions),
        "name": tuned.name,
        "verdict": tuned.verdict,
        "tried": tuned.tried,
    }
    write_pruning(arguments.out, tuned.settings, found)
    result = {"out": str(arguments.out), "pruning": tuned.settings.to_dict(), **found}
    emit(json.dumps(result) if arguments.json else _format(result | {"out": one_line(arguments.out)}))


def _require_replaceable(path: Path) -> None:
    require_writable(path)
    if path.exists() and path.stat().st_size:
        try:
            read_pruning(path)
        except ValueError as error:
            raise ValueError(f"{path} exists, and holds something other than settings. Give another --out.") from error


def _format(result: dict[str, Any]) -> str:
    body = [
        [
            trial["name"],
            speedup_cell(trial["speedup"]),
            *(share_cell(trial[half]["share"] if half in trial else None) for half in ("search", "check")),
        ]
        for trial in result["tried"]
    ]
    lines = [
        markdown_table(["Settings", "Speed-up", "Share of stock, searched", "Share of stock, kept aside"], body),
        "",
    ]
    if result["without_answers"]:
        lines.append(f"{result['without_answers']} questions have no answers, and are scored by agreement with stock.")
    if result["verdict"] == tuning.STOCK:
        lines.append("No faster settings keep {quality:.1%}, so {out} holds the stock model's.".format(**result))
    else:
        check = result["tried"][-1]["check"]
        words = {"questions": check["questions"], "quality": result["quality"], "share": share_cell(check["share"])}
        lines += ["Wrote {name} to {out}.".format(**result), VERDICTS[result["verdict"]].format(**words)]
    return "\n".join(lines)
