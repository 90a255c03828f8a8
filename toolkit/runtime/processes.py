"""Sharing work among the processes that `accelerate launch` or `torchrun` starts, on one machine or several.

The first process leads: it decides what is to be done, and alone writes the results. All of them work. They send each
other only small objects, so they talk through gloo whatever their devices.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from time import sleep
from typing import Any, TypeVar
from uuid import uuid4

import torch
from accelerate.utils import get_cpu_distributed_information, parse_flag_from_env
from torch import distributed

from leanvlm.utils.checks import InputError

from .hardware import pick_device

JOINING = timedelta(minutes=10)
WAITING = timedelta(hours=2)  # for a process that is alive, or whose machine has vanished. A death is seen at once
POLL_SECONDS = 0.02

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    """All processes must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine
    store: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def device(self, name: str) -> torch.device:
        """As `pick_device`, but each process of a machine takes another of its accelerators."""
        device = pick_device("cpu" if name == "auto" and parse_flag_from_env("ACCELERATE_USE_CPU") else name)
        if self.size == 1 or device.type == "cpu":
            return device
        index = self.local_rank % torch.accelerator.device_count() if device.index is None else device.index
        torch.accelerator.set_device_index(index)
        return torch.device(device.type, index)

    def from_leader(self, make: Callable[[], Result]) -> Result:
        """Only the leader calls `make`. All get its result.

        Not by a broadcast: gloo's thread would need the GIL to free its tensors, and torch 2.6 holds that while it
        waits for the thread in `destroy_process_group`.
        """
        box: list[Any] = [make() if self.leads else None]
        with _talking():
            if self.leads:
                for rank in range(1, self.size):
                    distributed.send_object_list(box, rank)
            else:
                distributed.recv_object_list(box, 0)
        return box[0]

    def require_alike(self, own: Mapping[str, object]) -> None:
        """Results from unlike machines must not be mixed."""
        for name, value in self.from_leader(lambda: own).items():
            if own[name] != value:
                raise InputError(
                    f"Process {self.rank} has the {name} {own[name]}, and process 0 has {value}. "
                    "Give all machines the same model and flags, and name a --dtype."
                )

    def stream(self, items: Sequence[Item], work: Callable[[Item], Iterable[Result]]) -> Iterator[Result]:
        """Each of the leader's `items` is worked on once, by whichever process is free.

        The leader yields all results as they come, each process's in their order. The others yield nothing.
        """
        if self.size == 1:
            yield from (result for item in items for result in work(item))
            return
        shared, name = self.from_leader(lambda: (items, uuid4().hex))
        queue = _Queue(distributed.PrefixStore(name, self.store))
        while (place := queue.claim()) < len(shared):
            for result in work(shared[place]):
                if self.leads:
                    yield from (result, *queue.take_all())
                else:
                    queue.put(result)
        for _ in _until_all_arrive():
            yield from queue.take_all() if self.leads else ()

    def help_with(self, work: Callable[[Item], Iterable[object]]) -> None:
        """What the others call while the leader reads a `stream`."""
        for _ in self.stream((), work):
            pass

    def map(
        self, items: Sequence[Item], work: Callable[[Item], Result], on_done: Callable[[Item], object]
    ) -> list[Result]:
        """Every process gets all results, in order. The leader calls `on_done` as each comes."""
        results = {}
        for place, result in self.stream([*enumerate(items)], lambda pair: [(pair[0], work(pair[1]))]):
            results[place] = result
            on_done(items[place])
        return self.from_leader(lambda: [results[place] for place in range(len(items))])


ALONE = ProcessGroup()


@dataclass
class _Queue:
    """Results lie in the store under consecutive numbers, until the leader takes them."""

    store: distributed.Store
    taken: int = 0

    def claim(self) -> int:
        with _talking():
            return self.store.add("claimed", 1) - 1

    def put(self, result: object) -> None:
        """Once this returns, the result is in the store: the check is a round trip, and comes after it."""
        data = pickle.dumps(result)
        with _talking():
            key = str(self.store.add("results", 1) - 1)
            self.store.set(key, data)  # type: ignore[arg-type]
            self.store.check([key])

    def take_all(self) -> list[Any]:
        results = []
        with _talking():
            while self.store.check([key := str(self.taken)]):
                results.append(pickle.loads(self.store.get(key)))
                self.store.delete_key(key)
                self.taken += 1
        return results


def _until_all_arrive() -> Iterator[None]:
    """Yields now and then, and once more at the end. Unlike a plain barrier, it can be interrupted."""
    with _talking():
        barrier: Any = distributed.barrier(async_op=True)
    while not barrier.is_completed():
        yield
        sleep(POLL_SECONDS)
    with _talking():
        barrier.wait()
    yield


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            "Another process has stopped or cannot be reached. See its message, then run the command again: "
            f"finished work is kept. Cause: {str(error).splitlines()[0]}"
        ) from error


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    """The processes of this launch. Without a launcher, this one alone."""
    place = get_cpu_distributed_information() if "MASTER_ADDR" in os.environ else None
    if place is None or place.world_size < 2:
        yield ALONE
        return
    with _talking():
        store, *_ = next(distributed.rendezvous("env://", place.rank, place.world_size, timeout=JOINING))
        own = distributed.PrefixStore(f"leanvlm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        distributed.init_process_group("gloo", store=own, rank=place.rank, world_size=place.world_size, timeout=WAITING)
    try:
        yield ProcessGroup(place.rank, place.world_size, place.local_rank, own)
    finally:
        distributed.destroy_process_group()
