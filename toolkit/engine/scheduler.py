"""The engine's loop: a request joins the running batch after its own prefill, and leaves it when it is done."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import Condition, get_ident
from time import perf_counter
from traceback import clear_frames

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor

from leanvlm.utils.checks import InputError

from ..runtime.hardware import is_device_fault, is_out_of_memory, without_cudnn_attention
from ..runtime.heap import trim_heap
from .decoders import BatchCache, Decoder
from .generating import can_share_generate, generate, needs_generate
from .request import EngineRequest
from .steps import by_request, decode, prefill

READ_AHEAD = 4  # waiting requests whose files are decoded meanwhile
TOKENS_PER_STEP = 64  # on a CPU, the prefill of so many takes at least as long as a decoding step
LONG_START = 1.0  # seconds. Beside so many, it costs little to give the freed memory back and fetch it again


class Scheduler:
    """Any thread may add a request, and one at a time takes a step.

    Attributes:
        lead_steps: After a long prefill, up to so many steps go before the next one, so that a short answer does not
            wait for the prefills of all later requests.
    """

    def __init__(self, free_memory: Callable[[], None]) -> None:
        self.free_memory, self.lead_steps = free_memory, 0
        self.waiting = list[EngineRequest]()
        self.running = list[EngineRequest]()
        self.gathered: list[EngineRequest] = []  # for a call of `generate`
        self._starting: list[EngineRequest] = []  # the one in its prefill
        self._caches: dict[Decoder, BatchCache] = {}  # each has the running requests of its decoder as rows
        self._changed = Condition()
        self._stepper: int | None = None

    @property
    def started(self) -> list[EngineRequest]:
        return [*self.running, *self.gathered, *self._starting]

    @property
    def has_work(self) -> bool:
        with self._changed:
            return bool(self.waiting or self.started)

    def add(self, request: EngineRequest) -> None:
        with self._changed:
            self.waiting = [*_staying(self.waiting), request]

    def step(self, is_needless: Callable[[], bool] = bool) -> None:
        """Start at most one request, and give each running one its next token.

        Only a fault of the device is raised. Any other goes to the completion that it belongs to.

        Args:
            is_needless: Tells whether other threads' steps have done what the caller waits for.
        """
        with self._changed:
            if self._stepper == get_ident():
                raise InputError("A callback cannot wait for the engine that calls it. Use add_request there.")
            self._changed.wait_for(lambda: self._stepper is None or is_needless())
            if is_needless():
                return
            self._stepper = get_ident()
        try:
            with torch.no_grad():
                self._step()
        except BaseException:
            self._requeue(self.started)
            raise
        finally:
            with self._changed:
                self._stepper = None
                self._changed.notify_all()

    def _step(self) -> None:
        self._drop_finished()
        gathered = len(self.gathered)
        has_next = self._take_next()
        for request in self.waiting[:READ_AHEAD]:
            request.read_ahead()
        if has_next:
            self._attempt(self._starting, self._start)
        if 0 < len(self.gathered) <= gathered:  # none has come to join them
            self._attempt([one for one in self.gathered if self._goes_with_first(one)], generate)
        self._drop_finished()
        for decoder in [*self._caches]:
            if rows := _rows_of(decoder, self.running):
                self._attempt(rows, self._decode)
        self._drop_finished()

    def _goes_with_first(self, request: EngineRequest) -> bool:
        return request is self.gathered[0] or can_share_generate(self.gathered[0], request)

    def _take_next(self) -> bool:
        newest = self.running[-1].completion if self.running else None
        if newest and len(newest.token_ids) <= min(self.lead_steps, newest.prompt_tokens // TOKENS_PER_STEP):
            return False
        with self._changed:
            batch = [*self.started, *self.waiting[:1]]
            if self.waiting and all(len(batch) <= one.batch_size for one in batch):
                self._starting = [self.waiting.pop(0)]
        return bool(self._starting)

    def _start(self, requests: Sequence[EngineRequest]) -> None:
        (request,), began = requests, perf_counter()
        if needs_generate(request):
            self._move(request, self.gathered)
            return
        with without_cudnn_attention():
            cache, scores = prefill(request)
        self._move(request, self.running)
        self._extend([request], scores, [[]])
        if request.completion.is_done:
            self.running.pop().has_left = True
        elif (decoder := request.prepared.decoder) in self._caches:
            self._caches[decoder].join(cache)
            if perf_counter() - began > LONG_START:
                trim_heap()
        else:
            self._caches[decoder] = decoder.new_batch(cache)

    def _move(self, request: EngineRequest, batch: list[EngineRequest]) -> None:
        with self._changed:
            self._starting = []
            batch.append(request)

    def _decode(self, requests: Sequence[EngineRequest]) -> None:
        drafts, cache = [request.draft() for request in requests], self._caches[requests[0].prepared.decoder]
        with without_cudnn_attention():
            scores = decode(requests, drafts, cache)
        cache.advance(self._extend(requests, scores, drafts))

    def _extend(self, requests: Sequence[EngineRequest], scores: Tensor, drafts: Sequence[list[int]]) -> list[int]:
        """How many tokens each has gained. A fault of its schema or its callbacks is its own."""
        counts = []
        for request, own in zip(requests, by_request(scores, drafts), strict=True):
            try:
                counts.append(request.extend(*own))
            except Exception as error:
                if is_device_fault(error):
                    raise
                request.completion.fail(error)
                counts.append(0)
        return counts

    def _drop_finished(self) -> None:
        with self._changed:
            self.waiting = _staying(self.waiting)
        self.gathered = _staying(self.gathered)
        before, self.running = self.running, _staying(self.running)
        for decoder, cache in [*self._caches.items()]:
            rows, staying = _rows_of(decoder, before), _rows_of(decoder, self.running)
            if not staying:
                self._caches.pop(decoder, None)
            elif len(staying) < len(rows):
                self._attempt(staying, partial(_keep_rows, cache, rows))

    def _attempt(self, requests: Sequence[EngineRequest], work: Callable[[Sequence[EngineRequest]], object]) -> None:
        """If several fail together, they wait again, and go on in batches of half the size."""
        try:
            work(requests)
        except Exception as error:
            if is_device_fault(error):
                raise
            clear_frames(error.__traceback__)  # they hold the tensors
            if is_out_of_memory(error) or requests[0] in self.running:
                requests = [*dict.fromkeys([*self.running, *requests])]
            self._requeue(requests)
            if is_out_of_memory(error):
                self.free_memory()
                clear_device_cache(garbage_collection=True)
            if len(requests) == 1:
                requests[0].completion.fail(error)
                return
            for request in requests:
                request.batch_size, request.lacked_memory = len(requests) // 2, is_out_of_memory(error)

    def _requeue(self, requests: Sequence[EngineRequest]) -> None:
        """`requests` has all of the running ones, or none."""
        with self._changed:
            self.waiting = [*requests, *self.waiting]
            self._starting = []
            self.gathered = [one for one in self.gathered if one not in requests]
            if any(one in requests for one in self.running):
                self.running, self._caches = [], {}


def _rows_of(decoder: Decoder, requests: Sequence[EngineRequest]) -> list[EngineRequest]:
    return [request for request in requests if request.prepared.decoder == decoder]


def _keep_rows(cache: BatchCache, rows: list[EngineRequest], staying: Sequence[EngineRequest]) -> None:
    cache.keep_rows([*map(rows.index, staying)])


def _staying(requests: Sequence[EngineRequest]) -> list[EngineRequest]:
    """The others are marked as having left."""
    for request in requests:
        request.has_left = request.completion.is_done
    return [request for request in requests if not request.has_left]
