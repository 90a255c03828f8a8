"""Questions without answers, about every image and page of folders."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from leanvlm.processors.media.page_files import find_files, open_pages
from leanvlm.utils.checks import InputError

from ..storage.files import digest_of
from .metrics import METRICS
from .questions import DEFAULT_METRIC, Question, checked_metric, group_names


def folder_questions(places: Sequence[Path], texts: Sequence[str], metric: str | None = None) -> list[Question]:
    """Each folder is a set, and the files that are named form one more. No page is decoded yet."""
    metric = checked_metric(metric or DEFAULT_METRIC)
    if not all(text.strip() for text in texts):
        raise InputError('--question is empty. Give it as text, such as "What is the total?"')
    prompts = [METRICS[metric].prompt.format(question=text) for text in dict.fromkeys(map(str.strip, texts))]
    folders = [*dict.fromkeys(place.resolve() for place in places if place.is_dir())]
    groups = dict(zip(folders, group_names(folders), strict=True))
    questions: dict[tuple[Path, int, str], Question] = {}
    for place in places:
        if not (files := find_files([place], _refuse)):
            raise InputError(f"There is no image or PDF in {place}. Check the path.")
        for file in files:
            name = place / file.relative_to(place.resolve()) if place.is_dir() else place
            for question in _about_file(name, groups.get(place.resolve(), "files"), prompts, metric):
                questions.setdefault((file, question.page or 1, question.prompt), question)
    return [*questions.values()]


def _refuse(error: OSError) -> NoReturn:
    raise error


def _about_file(file: Path, group: str, prompts: Sequence[str], metric: str) -> list[Question]:
    if not file.is_file():
        raise InputError(f"{file} is a pipe, a device or a broken link. Give a plain file.")
    with open_pages(file) as pages:
        numbers: Sequence[int | None] = range(1, pages.total + 1) if pages.total > 1 or pages.text else [None]
    digest, questions = digest_of(file), []
    for page in numbers:
        where, own_digest = (f"{file}, page {page}", f"{digest}:{page}") if page else (str(file), digest)
        for turn, prompt in enumerate(prompts, 1):
            name = f"{where}, question {turn}" if len(prompts) > 1 else where
            questions.append(Question(name, group, where, file, own_digest, prompt, (), metric, page))
    return questions
