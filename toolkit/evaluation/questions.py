"""Files of questions: one JSON object per line. Everything is checked before any model is loaded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any

from leanvlm.processors.media.image_reading import read_image

from ..files import Json, file_named, numbered_lines, parse_object, refuse_slips
from .metrics import METRICS, bag_of_words, yes_or_no

DEFAULT_METRIC = "contains"
FIELDS = ("id", "image", "question", "answers", "metric", "prompt")


@dataclass(frozen=True)
class Question:
    id: str
    group: str  # names the file
    where: str  # the file and line, for messages
    image: Path
    image_digest: str
    prompt: str
    answers: tuple[str, ...]
    metric: str

    def agree(self, reply: str, other: str) -> float:
        return METRICS[self.metric].agree(reply, other)

    def score(self, reply: str, stock_reply: str) -> float:
        """From 0 to 1, by the best of the answers. Without any, the stock model's reply is the right one."""
        if not self.answers:
            return self.agree(reply, stock_reply)
        return max(METRICS[self.metric].is_right(reply, answer) for answer in self.answers)

    def is_right(self, reply: str, stock_reply: str) -> bool:
        return self.score(reply, stock_reply) == 1


def read_questions(paths: Sequence[Path]) -> list[Question]:
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("A file of questions is given twice. Give each once.")
    questions, digests = [], dict[Path, str]()
    for path, group in zip(paths, _group_names(paths), strict=True):
        if not (lines := numbered_lines(path)):
            raise ValueError(f'{path} has no questions. Write one per line: {{"image": "a.png", "question": "..."}}')
        for number, line in lines:
            try:
                questions.append(_question(_fields(line), path, number, group, digests))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
    return questions


def _group_names(paths: Sequence[Path]) -> list[str]:
    """The files' names, or their folders' if those tell them apart."""
    choices = [path.stem for path in paths], [path.resolve().parent.name for path in paths], [*map(str, paths)]
    return next(names for names in choices if len(set(names)) == len(paths))


def _fields(line: str) -> Json:
    fields = parse_object(line, parse_float=str, parse_int=str)  # so that 30.90 keeps its zero
    refuse_slips(fields, FIELDS)
    for name in ("image", "question", *fields.keys() & {"prompt"}):
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise ValueError(f"{name!r} is missing or empty. Give it as text.")
    return fields


def _question(fields: Json, path: Path, number: int, group: str, digests: dict[Path, str]) -> Question:
    metric = DEFAULT_METRIC if fields.get("metric") is None else fields["metric"]
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}. Valid: {', '.join(METRICS)}.")
    image = file_named(fields["image"], path)
    if image not in digests:
        read_image(fields["image"] if "://" in fields["image"] else image)
        digests[image] = sha256(image.read_bytes()).hexdigest()
    return Question(
        id=str(fields.get("id", f"{group}:{number}")),
        group=group,
        where=f"{path}, line {number}",
        image=image,
        image_digest=digests[image],
        prompt=fields.get("prompt") or METRICS[metric].prompt.format(question=fields["question"].strip()),
        answers=_answers(fields.get("answers"), metric),
        metric=metric,
    )


def _answers(given: Any, metric: str) -> tuple[str, ...]:
    answers = [] if given is None else given if isinstance(given, list) else [given]
    if not all(isinstance(answer, str) and answer.strip() for answer in answers):
        raise ValueError(f'answers must be texts or numbers, such as ["30.90"]; got {json.dumps(given)}.')
    if metric == "yesno" and not all(map(yes_or_no, answers)):
        raise ValueError(f"metric 'yesno' needs the answer yes or no; got {json.dumps(given)}.")
    if metric == "words" and not all(map(bag_of_words, answers)):
        raise ValueError(
            f"metric 'words' counts numbers and words of three or more letters, and {json.dumps(given):.80} has an "
            "answer with none. Use 'contains' for short answers."
        )
    return tuple(answers)


def by_image(questions: Sequence[Question]) -> list[list[Question]]:
    images: dict[str, list[Question]] = {}
    for question in questions:
        images.setdefault(question.image_digest, []).append(question)
    return list(images.values())


def by_group(questions: Sequence[Question]) -> dict[str, list[Question]]:
    groups: dict[str, list[Question]] = {}
    for question in questions:
        groups.setdefault(question.group, []).append(question)
    return groups


def spread_sample(questions: Sequence[Question], count: int) -> list[Question]:
    """Up to `count` questions of each file, always the same ones, about different images as far as they go."""
    sample, random = [], Random(0)
    for group in by_group(questions).values():
        images = [random.sample(own, len(own)) for own in by_image(group)]
        random.shuffle(images)
        turns = [(turn, question) for own in images for turn, question in enumerate(own)]
        sample += [question for _, question in sorted(turns, key=lambda pair: pair[0])[:count]]
    return sample
