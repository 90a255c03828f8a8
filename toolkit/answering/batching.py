"""Grouping requests of like size, and answering a group so that no fault costs more than its own request."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from math import log2
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..faults import cause_of, is_device_fault, is_out_of_memory
from ..hardware import to_model
from ..processors.chat_inputs import Dialogue
from ..processors.image_reading import header_size
from .answerer import Answerer
from .request_file import Request

Outcomes = dict[int, dict[str, Any]]  # for a request's number, the fields of its reply, or an `error`


def like_sized(requests: Sequence[Request], size: int) -> list[list[Request]]:
    """Batches with equal numbers of images, clips and videos, and with similar images and questions.

    Only the images' headers are read. The smallest come first, so a batch size that had to be halved is never too
    small for what follows.
    """
    measure = cache(_image_size)

    def counts(request: Request) -> tuple[int, ...]:
        return tuple(map(len, reversed(request.sources)))

    def bulk(request: Request) -> Any:
        return counts(request), sorted(map(measure, request.sources.images)), len(request.question)

    groups = ([*group] for _, group in groupby(sorted(requests, key=bulk), counts))
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _image_size(source: str | Path) -> tuple[int, int]:
    """The area and the shape, which decide a model's number of tokens, both in coarse steps."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # a fault is reported when the image is read
        if size := header_size(source):
            width, height = size
            return round(log2(width * height) / 2), round(3 * abs(log2(width / height)))
    return 0, 0


class BatchRunner:
    """`load_model` is called at the first request that needs it. `size` is halved whenever memory runs out."""

    def __init__(self, answerer: Answerer, load_model: Callable[[], Any], size: int) -> None:
        self.answerer, self.load_model, self.size = answerer, cache(load_model), size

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
            inputs = self.answerer.inputs([*dialogues.values()]) if dialogues else None
        except Exception as error:  # stock processors raise all kinds of errors for odd media
            return self._failed(requests, error)
        if inputs is None:
            return errors
        model = self.load_model()
        try:
            replies = self.answerer.replies(model, to_model(inputs, model))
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
                    self.answerer.check_question(request.question)
                yield request.number, Dialogue(self.answerer.read(request.sources), [request.question])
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
