"""Answering a batch so that no fault costs more than its own request."""

import logging
from collections.abc import Mapping, Sequence

from accelerate.utils.memory import clear_device_cache

from leanvlm.processors.chat_inputs import Dialogue

from ..engine import Engine
from ..hardware import is_device_fault, is_out_of_memory
from .errors import api_error
from .jobs import Job

logger = logging.getLogger(__name__)


def answer_batch(engine: Engine, jobs: Sequence[Job]) -> None:
    """Each job is finished or failed, unless it was cancelled. Only a fault of the device is raised."""
    dialogues = {}
    for job in (job for job in jobs if not job.is_done):
        try:
            dialogues[job] = engine.dialogue(job.prompt.messages)
        except Exception as error:
            job.fail(api_error(error))
    parts = [[*dialogues]]
    while parts:
        part = [job for job in parts.pop() if not job.is_done]
        if part and not _attempt(engine, part, dialogues):
            parts += [part[len(part) // 2 :], part[: len(part) // 2]]


def _attempt(engine: Engine, jobs: Sequence[Job], dialogues: Mapping[Job, Dialogue]) -> bool:
    """False if they are to be tried again in halves."""
    try:
        engine.complete([dialogues[job] for job in jobs], jobs)
    except Exception as error:
        if is_device_fault(error):
            raise
        if is_out_of_memory(error):
            error.__traceback__ = None  # its frames hold the tensors
            clear_device_cache(garbage_collection=True)
        if len(jobs) > 1:
            logger.warning("A batch of %d failed with %s, and is tried in halves.", len(jobs), type(error).__name__)
            return False
        jobs[0].fail(api_error(error))
    return True
