"""`leanvlm tune`: the search, and its report."""

import json
from argparse import Namespace
from pathlib import Path

from leanvlm.conversions.loading import load_config
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.utils.checks import InputError

from ..evaluation import tuning
from ..evaluation.forecast import sample_size_notice
from ..evaluation.questions import spread_sample
from ..evaluation.timing import Candidate
from ..runtime.processes import ProcessGroup, process_group
from ..runtime.pruning_choice import named_settings
from ..runtime.settings_file import read_pruning, write_pruning
from ..storage.files import Json, require_writable
from .evaluate import chosen_evaluator, chosen_questions, say_duration
from .loading_flags import chosen_source, pruning_choice
from .terminal import emit, markdown_table, one_line, say, share_cell, speedup_cell

VERDICTS = {
    tuning.CONFIRMED: "{questions} questions that were not searched on confirm that it keeps {quality:.1%}.",
    tuning.TOO_FEW: (
        "The {questions} questions that were not searched on are too few to tell whether it keeps {quality:.1%}: they "
        "give {share}. Add questions, or lower --quality."
    ),
}


def run(arguments: Namespace) -> None:
    with process_group() as processes:
        _tune(arguments, processes)


def _tune(arguments: Namespace, processes: ProcessGroup) -> None:
    questions = processes.from_leader(lambda: chosen_questions(arguments, arguments.out, "--out"))
    search, aside = tuning.split_questions(questions)
    _require_replaceable(arguments.out)
    config = load_config(chosen_source(arguments))
    chosen = pruning_choice(arguments).several(config)
    evaluator = chosen_evaluator(arguments, questions, processes)
    if processes.leads:
        say(sample_size_notice(len(questions), arguments.quality, parts=2))

    def candidates_for(settings: list[PruningSettings]) -> list[Candidate]:
        named = named_settings(config, settings)
        return [evaluator.candidate(name, one, arguments.quantize) for name, one in named.items()]

    settings, stage_record = chosen or tuning.usual_candidates(config), None
    timed = len(spread_sample(search, arguments.timed))
    say_duration(evaluator, [evaluator.stock, *candidates_for(settings)], search + aside, timed, "up to ")
    if not chosen and (with_check := tuning.tune_stage(evaluator, questions, arguments.quality)):
        stage, check = with_check
        staged = tuning.stage_candidates(config, stage)
        settings, stage_record = settings + staged, stage._asdict() | {"pruning": staged[0].to_dict(), "check": check}
        if processes.leads:
            say(_format_stage(stage_record))
    tuned = tuning.tune(evaluator, candidates_for(settings), questions, arguments.quality, arguments.timed)
    if not processes.leads:
        return
    found = evaluator.summary(questions) | {"quality": arguments.quality, "quantize": arguments.quantize}
    found |= {"name": tuned.name, "verdict": tuned.verdict, "stage": stage_record, "tried": tuned.tried}
    write_pruning(arguments.out, tuned.settings, found)
    result = {"out": str(arguments.out), "pruning": tuned.settings.to_dict(), **found}
    emit(json.dumps(result) if arguments.json else _format(result | {"out": one_line(arguments.out)}))


def _require_replaceable(path: Path) -> None:
    require_writable(path)
    if path.exists() and path.stat().st_size:
        try:
            read_pruning(path)
        except InputError as error:
            raise InputError(f"{path} exists, and holds something other than settings. Give another --out.") from error


def _format_stage(stage: Json) -> str:
    check = stage["check"]
    right = f"it gets {check['right']} right, which is" if check["labelled"] else "it keeps"
    return (
        f"Found a stage: after layer {stage['layer']}, {stage['share']:.0%} of the visual tokens stay, chosen by heads "
        f"{[*stage['heads']]}. By itself, on the {check['questions']} questions that were not searched on, {right} "
        f"{share_cell(check['share'])} of stock; {check['agreement']:.0%} agree."
    )


def _format(result: Json) -> str:
    def row(trial: Json) -> list[str]:
        shares = (trial[half]["share"] if half in trial else None for half in ("search", "check"))
        return [trial["name"], speedup_cell(trial["speedup"]), *map(share_cell, shares)]

    header = ["Settings", "Speed-up", "Share of stock, searched", "Share of stock, kept aside"]
    lines = [markdown_table(header, [*map(row, result["tried"])]), ""]
    if result["stage"]:
        lines.append(_format_stage(result["stage"]))
    if result["without_answers"]:
        lines.append(f"{result['without_answers']} questions have no answers, and are scored by agreement with stock.")
    if result["verdict"] == tuning.STOCK:
        lines.append("No faster settings keep {quality:.1%}, so {out} holds the stock model's.".format(**result))
    else:
        check = result["tried"][-1]["check"]
        words = {"questions": check["questions"], "quality": result["quality"], "share": share_cell(check["share"])}
        lines += ["Wrote {name} to {out}.".format(**result), VERDICTS[result["verdict"]].format(**words)]
    return "\n".join(lines)
