"""Feeding many requests to the engine, so that no fault costs more than its own request."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from leanvlm.processors.chat_message import Dialogue, Medium, media_in, sources_in
from leanvlm.processors.media.blank_pages import is_blank
from leanvlm.utils.checks import InputError

from ..engine.completions import Completion
from ..engine.engine import Engine
from ..engine.messages import require_words, with_question
from ..engine.options import RequestOptions
from ..engine.request import EngineRequest
from ..runtime.hardware import cause_of, is_out_of_memory
from .documents import read_pages
from .request import Request
from .table import Outcomes

BLANK = {"answer": "", "finish_reason": "stop", "stop_reason": "blank", "prompt_tokens": 0, "new_tokens": 0}


def by_media(requests: Sequence[Request]) -> list[Request]:
    """Those about the same media follow each other, for the feature cache."""
    first = {(one.media, *one.pages): one.number for one in reversed(requests)}
    return sorted(requests, key=lambda one: first[one.media, *one.pages])


class Read(NamedTuple):
    dialogue: Dialogue
    options: RequestOptions


class BatchRunner:
    """At most `size` requests run together. That stays halved once memory has run out."""

    def __init__(self, engine: Engine, size: int) -> None:
        self.engine, self.size = engine, size
        self._read_pages = lru_cache(1)(read_pages)  # for further questions about a page

    def answer(self, requests: Sequence[Request]) -> Iterator[Outcomes]:
        """Yields the outcomes as they come. Beside the running requests, only the next one's pixels are held."""
        active = dict[EngineRequest, Request]()
        with ThreadPoolExecutor(1) as reader:
            readings = ((one, reader.submit(self._read, one)) for one in requests)
            ahead = next(readings, None)
            while ahead or active:
                if ahead and len(active) < self.size and not self.engine.scheduler.waiting:
                    request, read = ahead[0], ahead[1].result()
                    ahead = next(readings, None)
                    if not isinstance(read, Read):
                        yield {request.number: read}
                        continue
                    self.engine.load()  # its faults end the run
                    active[self.engine.add_request(read.dialogue, Completion(read.options), self.size)] = request
                self.engine.step()
                self._follow_memory(active)
                if done := {
                    active.pop(one).number: _outcome(own, one) for one, own in [*active.items()] if one.is_over
                }:
                    yield done

    def _follow_memory(self, active: Iterable[EngineRequest]) -> None:
        if (size := min((one.batch_size for one in active if one.lacked_memory), default=self.size)) < self.size:
            warnings.warn(f"Memory ran out for the running requests. Going on with {size}.", stacklevel=3)
            self.size = size

    def _read(self, request: Request) -> Read | Mapping[str, object]:
        """Or the outcome of one that needs no model."""
        if request.error:
            return _error(request, request.error)
        try:
            self.engine.settings_of(request.options)
            require_words(request.dialogue)
            dialogue, options = self._with_pages(request) if request.pages else (request.dialogue, request.options)
            dialogue = self.engine.read_media(self.engine.checked(dialogue, options))
            request.require_unchanged()
            if request.is_page and all(map(is_blank, sources_in(dialogue[-1:], "image"))):
                return BLANK
        except Exception as error:  # decoders raise all kinds of errors for odd media
            return _error(request, cause_of(error))
        return Read(dialogue, options)

    def _with_pages(self, request: Request) -> tuple[Dialogue, RequestOptions]:
        """The pages take their file's place, and their text layer is the draft."""
        *earlier, document = media_in(request.dialogue)
        self.engine.limits.check_count(len(earlier) + len(request.pages))
        images, text = self._read_pages(document.source, (*request.pages,))
        dialogue = with_question(request.dialogue[:-1], [Medium("image", one) for one in images], request.question)
        return dialogue, replace(request.options, draft=text) if text else request.options


def _outcome(request: Request, answered: EngineRequest) -> Mapping[str, object]:
    if (fault := answered.fault) is not None:
        alone = "Memory ran out for this request alone. Give fewer or smaller images, or prune more."
        return _error(request, alone if is_out_of_memory(fault) else cause_of(fault))
    try:
        if sources_in(request.dialogue, "audio"):  # only the processor has read the clips
            request.require_unchanged()
    except InputError as error:
        return _error(request, str(error))
    return answered.reply.to_dict()


def _error(request: Request, cause: str) -> dict[str, str]:
    return {"error": cause if cause.startswith(f"{request.place} ") else f"{request.place}: {cause}"}
