"""Timing calls in turn, so that a drift in the machine's speed meets all of them alike."""

from collections.abc import Callable
from time import perf_counter
from typing import Any


def seconds(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def interleaved(calls: list[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """Each call's times. They take turns at going first, after a round of warming up."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds + 1):
        for index in sorted(range(len(calls)), reverse=bool(turn % 2)):
            times[index].append(seconds(calls[index]))
    return [own[1:] for own in times]
