"""What `eval` and `tune` share: their flags, and getting ready to put questions to a model."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..conversions.loading import load, load_processor
from ..evaluation.examiner import Examiner
from ..evaluation.questions import Question, by_image, read_questions, spread_sample
from ..evaluation.work_folder import WorkFolder
from ..hardware import pick_device, pick_dtype
from ..processors.chat_inputs import check_question
from .options import DEFAULT_MODEL, add_hardware_flags, add_pruning_flags, positive_integer, say


def add_examining_flags(parser: ArgumentParser) -> None:
    parser.add_argument("questions", nargs="+", type=Path, metavar="QUESTIONS.jsonl", help="one file for each set")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    parser.add_argument("--sample", type=positive_integer, metavar="N", help="use only N questions of each file")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=16, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("leanvlm-work"),
        metavar="FOLDER",
        help="keeps finished work, to resume from and to share between runs (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_hardware_flags(parser)
    add_pruning_flags(parser, several=True, methods=True)


def chosen_questions(arguments: Namespace) -> list[Question]:
    questions = read_questions(arguments.questions)
    if arguments.sample:
        sample = set(spread_sample(questions, arguments.sample))
        questions = [question for question in questions if question in sample]
    return questions


def make_examiner(arguments: Namespace, config: Any, questions: Sequence[Question]) -> Examiner:
    device, processor = pick_device(arguments.device), load_processor(arguments.model)
    for question in questions:
        try:
            check_question(processor, question.prompt)
        except ValueError as error:
            raise ValueError(f"{question.where}: {error}") from error
    work = WorkFolder(arguments.work)
    say(f"{len(questions)} questions about {len(by_image(questions))} images; work is kept in {work.path}")
    model = load(arguments.model, dtype=pick_dtype(device, config.dtype, arguments.dtype), device_map=device)
    return Examiner(arguments.model, model, processor, work, arguments.max_new_tokens, _progress)


def _progress(items: Sequence[Any], title: str) -> Any:
    return tqdm(items, title, unit="question", mininterval=0.1 if sys.stderr.isatty() else 30, disable=not items)
