"""The queue's places, and the one thread that takes the engine's steps."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Condition, Thread

from leanvlm.models.common.compiling import compile_obstacle
from leanvlm.processors.chat_message import Dialogue

from ..engine.engine import Engine
from ..engine.graph_decoder import gains_by_compiling
from ..engine.request import EngineRequest
from ..engine.warming_up import warm_up
from .errors import queue_full, worker_stopped
from .jobs import Job
from .metrics import Metrics
from .settings import ServerSettings

CPU_LEAD_STEPS = 16  # enough for a short answer

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine, settings: ServerSettings, metrics: Metrics) -> None:
        self.engine, self.settings, self.metrics = engine, settings, metrics
        self._changed, self._accepted, self.is_alive = Condition(), 0, False
        self._jobs = set[Job]()
        scheduler = engine.scheduler
        model = engine.load()
        if engine.compile is None:
            engine.compile = gains_by_compiling(engine.device) and compile_obstacle(model) is None
        if engine.compile:
            logger.info("Compiling the model. With an empty cache of graphs, this takes minutes.")
            warm_up(engine, settings.batch_size)
        scheduler.lead_steps = CPU_LEAD_STEPS if engine.device.type == "cpu" else 0
        metrics.accepted.set_function(lambda: self._accepted)
        metrics.waiting.set_function(lambda: _unfinished(scheduler.waiting))
        metrics.running.set_function(lambda: _unfinished(scheduler.started))
        metrics.cache_bytes.set_function(lambda: engine.feature_cache.nbytes)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.is_alive, thread = True, Thread(target=self._work, name="leanvlm-worker", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop()
            thread.join()

    def require_room(self) -> None:
        if not self.is_alive:
            raise worker_stopped()
        if self._accepted >= self.settings.max_queue:
            raise queue_full(f"with {self._accepted} requests")

    @contextmanager
    def place(self) -> Iterator[None]:
        """One of the queue's places, which a request holds from its body's last byte to its answer's."""
        self.require_room()
        self._accepted += 1
        try:
            yield
        finally:
            self._accepted -= 1

    @contextmanager
    def submitted(self, dialogue: Dialogue, job: Job) -> Iterator[None]:
        """Leaving the block cancels the job, whether it waits or runs."""
        with self._changed:
            if not self.is_alive:
                raise worker_stopped()
            self.engine.add_request(dialogue, job, self.settings.batch_size)
            self._jobs.add(job)
            self._changed.notify()
        try:
            yield
        finally:
            job.cancel()
            with self._changed:
                self._jobs.remove(job)

    def _stop(self) -> None:
        with self._changed:
            self.is_alive = False
            for choice in (one for job in self._jobs for one in job.choices if not one.is_done):
                choice.fail(worker_stopped())
            self._changed.notify()

    def _work(self) -> None:
        try:
            while self._wait_for_work():
                self.engine.step()
                if rows := len(self.engine.scheduler.running):
                    self.metrics.batch_size.observe(rows)
        except BaseException:  # a panic in a library written in Rust is not an Exception
            logger.exception("The model's worker has stopped. Restart the server.")
        finally:
            self._stop()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.engine.scheduler.has_work or not self.is_alive)
            return self.is_alive


def _unfinished(requests: Sequence[EngineRequest]) -> int:
    return sum(not request.completion.is_done for request in requests)
