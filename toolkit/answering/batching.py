"""Grouping requests of like size, and answering a group so that no fault costs more than its own request."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from math import log2
from pathlib import Path

from accelerate.utils.memory import clear_device_cache

from leanvlm.processors.chat_inputs import Dialogue
from leanvlm.processors.media.image_reading import header_size

from ..checkpoints import identity
from ..engine import Engine
from ..hardware import cause_of, dtype_name, is_device_fault, is_out_of_memory
from ..streaming import Reporter
from .answer_file import opened_answers
from .request_file import Request, short_digest

Outcomes = dict[int, Mapping[str, object]]  # for a request's number, the fields of its reply, or an `error`


def like_sized(requests: Sequence[Request], size: int) -> list[list[Request]]:
    """Batches with equal numbers of images, clips and videos, and with similar images and questions.

    Only the images' headers are read. The smallest come first, so a batch size that had to be halved is never too
    small for what follows.
    """
    measure = cache(_image_size)

    def counts(request: Request) -> tuple[int, ...]:
        return tuple(map(len, reversed(request.sources)))

    def bulk(request: Request) -> tuple[tuple[int, ...], list[tuple[int, int]], int]:
        sizes = sorted(measure(image) for image in request.sources.images if isinstance(image, str | Path))
        return counts(request), sizes, len(request.question)

    groups = ([*group] for _, group in groupby(sorted(requests, key=bulk), counts))
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _image_size(source: str | Path) -> tuple[int, int]:
    """The area and the shape, which decide a model's number of tokens, both in coarse steps."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a fault is reported when the image is read
        if size := header_size(source):
            width, height = size
            return round(log2(width * height) / 2), round(3 * abs(log2(width / height)))
    return 0, 0


def answer_file(
    engine: Engine, requests: Sequence[Request], out: Path, batch_size: int, reporter: Reporter
) -> Counter[str]:
    """Answer those that `out` lacks, and count the outcomes. The leader alone has the requests, writes and counts."""
    processes, runner, counts = engine.loader.processes, BatchRunner(engine, batch_size), Counter[str]()
    setup = {  # all that an answer depends on beside its request
        "model": identity(engine.source)[:16],
        "pruning": short_digest(engine.pruning.to_dict()),
        "dtype": dtype_name(engine.dtype),
        "quantize": engine.loader.quantize,
        "max_new_tokens": engine.max_new_tokens,
        **({"frames": engine.frames} if engine.config.supports_video else {}),
    }
    processes.require_alike(setup)
    if not processes.leads:
        processes.help_with(runner.answer)
        return counts
    with opened_answers(out, requests, setup) as answers:
        if answers.set_aside:
            reporter.say(f"{answers.set_aside} answers fit no request now, and are kept in {answers.unused_path}")
        counts.update(answered=0, earlier=len(answers.answered), failed=0)
        rest = [request for request in requests if request.number not in answers.answered]
        with reporter.progress_bar("answering", "request", total=len(requests), initial=counts["earlier"]) as bar:
            for outcomes in processes.stream(like_sized(rest, batch_size), runner.answer):
                answers.append(outcomes)
                for outcome in outcomes.values():
                    counts["failed" if "error" in outcome else "answered"] += 1
                    if "error" in outcome:
                        reporter.say(f"failed: {outcome['error']}")
                bar.update(len(outcomes))
        answers.finish()
    return counts


class BatchRunner:
    """`size` is halved whenever memory runs out."""

    def __init__(self, engine: Engine, size: int) -> None:
        self.engine, self.size = engine, size

    def answer(self, requests: Sequence[Request]) -> Iterator[Outcomes]:
        """Yields each part as it is finished. A part that fails as a whole is tried again in halves."""
        parts = [requests]
        while parts:
            part = parts.pop()
            if len(part) <= self.size and (outcomes := self._attempt(part)) is not None:
                yield outcomes
            else:
                middle = min(self.size, (len(part) + 1) // 2)
                parts += [part[middle:], part[:middle]]

    def _attempt(self, requests: Sequence[Request]) -> Outcomes | None:
        errors: Outcomes = {}
        try:
            dialogues = dict(self._readable(requests, errors))
            inputs = self.engine.inputs([*dialogues.values()]) if dialogues else None
        except Exception as error:  # stock processors raise all kinds of errors for odd media
            return self._failed(requests, error)
        if inputs is None:
            return errors
        self.engine.load()  # its faults end the run
        try:
            replies = self.engine.generate(inputs)
        except Exception as error:
            if is_device_fault(error):
                raise
            return self._failed(requests, error)
        return errors | {number: reply.to_dict() for number, reply in zip(dialogues, replies, strict=True)}

    def _readable(self, requests: Sequence[Request], errors: Outcomes) -> Iterator[tuple[int, Dialogue]]:
        """The others go into `errors`, so that the usual faults do not split a batch."""
        for request in requests:
            try:
                if request.error:
                    raise ValueError(request.error)
                if request.question or not request.sources.clips:
                    self.engine.check_question(request.question)
                yield request.number, Dialogue(self.engine.read(request.sources), [request.question])
            except ValueError as error:
                errors[request.number] = _error(request, cause_of(error))

    def _failed(self, requests: Sequence[Request], error: Exception) -> Outcomes | None:
        cause = cause_of(error)
        if is_out_of_memory(error):
            error.__traceback__ = None  # its frames hold the tensors
            clear_device_cache(garbage_collection=True)
            cause = "Memory ran out for this request alone. Give fewer or smaller images, or prune more."
            if len(requests) > 1:
                self.size = len(requests) // 2
                warnings.warn(f"Memory ran out for {len(requests)} requests. Going on with {self.size}.", stacklevel=2)
        return None if len(requests) > 1 else {requests[0].number: _error(requests[0], cause)}


def _error(request: Request, cause: str) -> dict[str, str]:
    return {"error": f"line {request.line}: {cause}"}
