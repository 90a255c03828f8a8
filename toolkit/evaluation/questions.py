"""Files of questions. Everything is checked before any model is loaded."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path
from random import Random

from PIL.Image import Image

from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.page_files import SUFFIXES, open_pages
from leanvlm.utils.checks import InputError

from ..engine.options import OPTION_FIELDS
from ..storage.csv_files import LABEL_COLUMNS
from ..storage.dataset_layouts import LAYOUT_FIELDS, is_pope, with_own_names, without_placeholders
from ..storage.files import Json, digest_of, file_named, refuse_slips
from ..storage.record_files import Record, read_records
from .metrics import METRICS, bag_of_words, yes_or_no

DEFAULT_METRIC = "contains"
FIELDS = ("id", "image", "question", "answers", "metric", "prompt")
COLUMNS = (*FIELDS, *LAYOUT_FIELDS, "answer")
OF_REQUESTS = ("system", "system_prompt", "messages", *OPTION_FIELDS)  # what only `ask --batch` honours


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
    page: int | None = None  # of a PDF, or of a TIFF that has several

    def read_image(self) -> Image:
        """Its replies are stored under `image_digest`, so the file must still be the one that was checked."""
        if self.page is None:
            image = read_image(self.image)
        else:
            with open_pages(self.image) as pages:
                image = pages.read(self.page)
        if not self.image_digest.startswith(digest_of(self.image)):
            raise InputError(f"{self.image} has changed since this run began. Run the command again.")
        return image

    def agree(self, reply: str, other: str) -> float:
        return METRICS[self.metric].agree(reply, other)

    def score(self, reply: str, stock_reply: str) -> float:
        """From 0 to 1, by the best of the answers. Without any, the stock model's reply is the right one."""
        if not self.answers:
            return self.agree(reply, stock_reply)
        return max(METRICS[self.metric].is_right(reply, answer) for answer in self.answers)

    def is_right(self, reply: str, stock_reply: str) -> bool:
        return self.score(reply, stock_reply) == 1


def read_questions(
    paths: Sequence[Path], image_folder: Path | None = None, metric: str | None = None
) -> list[Question]:
    """`metric` is for the questions that name none."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file of questions is given twice. Give each once.")
    checked_metric(metric or DEFAULT_METRIC)
    if images := [path for path in paths if path.is_dir() or path.suffix.lower() in SUFFIXES]:
        raise InputError(f'{images[0]} is no file of questions. To ask about its images, add --question "TEXT".')
    questions, digest = [], cache(_image_digest)
    for path, group in zip(paths, group_names(paths), strict=True):
        if not (records := read_records(path, COLUMNS, ["conversations"], str)):  # so that 30.90 keeps its zero
            raise InputError(f'{path} has no questions. Write one per line: {{"image": "a.png", "question": "..."}}')
        labels = _label_field(path, records)
        for record in records:
            try:
                for fields in _asked(record, f"{group}:{record.number}", metric, labels):
                    image = file_named(fields["image"], path, image_folder)
                    known = digest(fields["image"] if "://" in fields["image"] else image)
                    questions.append(_question(fields, group, f"{path}, {record.place}", image, known))
            except InputError as error:
                raise InputError(f"{path}, {record.place}: {error}") from error
        if unused := sorted({name for record in records for name in record.fields} & {*OF_REQUESTS}):
            warnings.warn(
                f"Scoring asks one question, greedily, and does not use {', '.join(unused)} of {path}.", stacklevel=2
            )
    return questions


def _label_field(path: Path, records: Sequence[Record]) -> str:
    """The one that stands for `answers`. The user is told if it is a guess, or if none fits though there are others."""
    names = {name for record in records for name in record.fields}
    if names & {"answers", "answer", "conversations"} or any(is_pope(record.fields) for record in records):
        return "answer"
    if found := next((name for name in LABEL_COLUMNS if name in names), None):
        warnings.warn(f"{path} has no field 'answers', so {found!r} is taken for the right answers.", stacklevel=3)
    elif others := sorted(names - {*COLUMNS, *OF_REQUESTS}):
        warnings.warn(f"{path} has no answers. If {', '.join(others):.200} has them, name it 'answers'.", stacklevel=3)
    return found or "answer"


def group_names(paths: Sequence[Path]) -> list[str]:
    """The files' names, or their folders' if those tell them apart."""
    choices = [path.stem for path in paths], [path.resolve().parent.name for path in paths], [*map(str, paths)]
    return next(names for names in choices if len(set(names)) == len(paths))


def _asked(record: Record, name: str, metric: str | None, labels: str) -> list[Json]:
    """The fields of each of its questions, under our names. POPE's text is a bare question, and LLaVA's a prompt."""
    if record.error:
        raise InputError(record.error)
    fields = record.fields
    refuse_slips({name: fields[name] for name in fields if name in FIELDS or name not in COLUMNS}, FIELDS)
    defaults = {"id": name, "metric": metric or DEFAULT_METRIC, "answers": fields.get(labels)}
    if is_pope(fields):
        is_binary = str(fields["label"]).strip().lower() in ("yes", "no")
        defaults |= {"answers": fields["label"], "metric": metric or ("yesno" if is_binary else DEFAULT_METRIC)}
        fields = {"id": fields.get("question_id", name)} | fields | {"question": fields["text"]}
    fields = defaults | with_own_names(fields)
    is_talk = "conversations" in fields and not fields.keys() & {"question", "prompt"}
    return [*map(_checked, _exchanges(fields) if is_talk else [fields])]


def _exchanges(fields: Json) -> list[Json]:
    """Each of the user's turns is a question of its own, and the turn after it is the answer."""
    messages = fields["messages"]
    if any(one["role"] != ("user", "assistant")[place % 2] for place, one in enumerate(messages)):
        raise InputError("'conversations' must alternate between human and gpt, and start with human. Remove the rest.")
    texts = [one["content"] for one in messages]
    return [
        fields
        | {"prompt": without_placeholders(prompt), "answers": (answer or "").strip() or fields["answers"]}
        | ({"id": f"{fields['id']}:{turn}"} if len(texts) > 2 else {})
        for turn, (prompt, answer) in enumerate(zip_longest(texts[::2], texts[1::2]), 1)
    ]


def _checked(fields: Json) -> Json:
    for name in ("image", *sorted(fields.keys() & {"question", "prompt"} or {"question"})):
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise InputError(f"{name!r} is missing or empty. Give it as text.")
    return fields


def checked_metric(metric: object) -> str:
    if not isinstance(metric, str) or metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}. Valid: {', '.join(METRICS)}.")
    return metric


def _image_digest(image: str | Path) -> str:
    read_image(image)
    return sha256(Path(image).read_bytes()).hexdigest()


def _question(fields: Json, group: str, where: str, image: Path, image_digest: str) -> Question:
    metric = checked_metric(fields["metric"])
    return Question(
        id=str(fields["id"]),
        group=group,
        where=where,
        image=image,
        image_digest=image_digest,
        prompt=fields.get("prompt") or METRICS[metric].prompt.format(question=fields["question"].strip()),
        answers=_answers(fields["answers"], metric),
        metric=metric,
    )


def _answers(given: object, metric: str) -> tuple[str, ...]:
    listed = [] if given is None else given if isinstance(given, list) else [given]
    answers = [answer for answer in listed if isinstance(answer, str) and answer.strip()]
    if len(answers) < len(listed):
        raise InputError(f'answers must be texts or numbers, such as ["30.90"]; got {json.dumps(given)}.')
    if metric == "yesno" and not all(map(yes_or_no, answers)):
        raise InputError(f"metric 'yesno' needs the answer yes or no; got {json.dumps(given)}.")
    if metric == "words" and not all(map(bag_of_words, answers)):
        raise InputError(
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
