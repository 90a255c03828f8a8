"""Sharing work among the processes that `accelerate launch` or `torchrun` starts, by accelerate's split and gather.

The first process leads: it decides what is to be done, and alone writes the results. All of them work. They send each
other only small objects, so they talk through gloo whatever their devices.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, get_cpu_distributed_information, parse_flag_from_env

from leanvlm.utils.checks import InputError

from .hardware import pick_device

WAITING = timedelta(hours=2)  # for a process that is alive. A death is seen at once

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    """All processes must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine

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
        """Only the leader calls `make`. All get its result."""
        box: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            with _talking():
                broadcast_object_list(box)
        return box[0]

    def require_alike(self, own: Mapping[str, object]) -> None:
        """Results from unlike machines must not be mixed."""
        require_alike(own, self.from_leader(lambda: own), f"Process {self.rank}", "process 0")

    def stream(self, items: Sequence[Item], work: Callable[[Item], Iterable[Result]]) -> Iterator[Result]:
        """Each of the leader's `items` is worked on once. In each round, every process takes one.

        The leader yields the results in order, round by round. The others yield nothing.
        """
        if self.size == 1:
            yield from (result for item in items for result in work(item))
            return
        shared = self.from_leader(lambda: [*items])
        for start in range(0, len(shared), self.size):
            places = [*range(start, start + self.size)]
            with PartialState(cpu=True).split_between_processes(places) as (place,):
                own = [*work(shared[place])] if place < len(shared) else []
            with _talking():
                results = gather_object(own)
            yield from results if self.leads else ()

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


def require_alike(own: Mapping[str, object], expected: Mapping[str, object], one: str, other: str) -> None:
    """`one` and `other` name who has each."""
    for name, value in expected.items():
        if own[name] != value:
            raise InputError(
                f"{one} has the {name} {own[name]}, and {other} has {value}. "
                "Give all machines the same model and flags, and name a --dtype."
            )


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
        state = PartialState(cpu=True, backend="gloo", timeout=WAITING)
    try:
        yield ProcessGroup(state.process_index, state.num_processes, place.local_rank)
        with suppress(RuntimeError):  # the work is done. Until here, gloo's threads may still be freeing its tensors
            state.wait_for_everyone()
    finally:
        state.destroy_process_group()
