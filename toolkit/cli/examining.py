"""What `eval` and `tune` share: their flags, and getting ready to put questions to a model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..answering.answerer import Answerer
from ..checkpoints import identity
from ..conversions.loading import load_processor
from ..evaluation.examiner import Examiner
from ..evaluation.questions import Question, by_image, read_questions, spread_sample
from ..evaluation.work_folder import WorkFolder
from ..files import require_apart
from ..hardware import dtype_name
from ..processes import ALONE, Team
from .limit_flags import add_limit_flags, chosen_limits
from .loading_flags import Loader, add_loading_flags, chosen_source
from .options import DEFAULT_MODEL, add_pruning_flags, positive_integer, progress_bar, pruning_files
from .terminal import say


def add_examining_flags(parser: ArgumentParser) -> None:
    parser.add_argument("questions", nargs="+", type=Path, metavar="QUESTIONS.jsonl", help="one file for each set")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    parser.add_argument("--sample", type=positive_integer, metavar="N", help="use only N questions of each file")
    parser.add_argument(
        "--max-new-tokens", type=positive_integer, metavar="N", help="default: 16, or 1500 for the metric words"
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("leanvlm-work"),
        metavar="FOLDER",
        help="keeps finished work, to resume from and to share between runs (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_pruning_flags(parser, several=True, methods=True)
    add_limit_flags(parser, "image_pixels", "prompt_tokens")


def chosen_questions(arguments: Namespace, output: Path | None, flag: str) -> list[Question]:
    """`output` is the file that `flag` names, which must be none of the inputs."""
    questions = read_questions(arguments.questions)
    if output:
        images = (question.image for question in questions)
        require_apart(output, flag, [*arguments.questions, *pruning_files(arguments), *images])
    if arguments.sample:
        sample = set(spread_sample(questions, arguments.sample))
        questions = [question for question in questions if question in sample]
    return questions


def make_examiner(arguments: Namespace, config: Any, questions: Sequence[Question], team: Team = ALONE) -> Examiner:
    loader = Loader.from_flags(chosen_source(arguments), config, arguments, team)
    processor, limits = load_processor(loader.source), chosen_limits(arguments)
    answerer = Answerer(config, processor, limits=limits)
    for question in questions:
        try:
            answerer.check_question(question.prompt)
        except ValueError as error:
            raise ValueError(f"{question.where}: {error}") from error
    if team.size > 1:
        team.require_alike({"model": identity(loader.source), "dtype": dtype_name(loader.dtype)})
    work = WorkFolder(arguments.work)
    if team.leads:
        say(f"{len(questions)} questions about {len(by_image(questions))} images; work is kept in {work.path}")
    model = loader.load()

    def progress(items: Sequence[Any], title: str) -> Any:
        return progress_bar(title, "question", iterable=items, disable=not (items and team.leads))

    examiner = Examiner(loader.source, model, processor, work, arguments.max_new_tokens, progress, team, limits)
    examiner.setup |= {name: value for name, value in loader.speed_flags.items() if value is not None}
    return examiner
