"""Timing calls in turn, so that a drift in the machine's speed affects all of them alike."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def interleaved(*calls: Callable[[], object], rounds: int) -> list[list[float]]:
    """Each call's times. The order is reversed in every other round, and a warm-up round is not counted."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(rounds + 1):
        for index in sorted(range(len(calls)), reverse=bool(turn % 2)):
            times[index].append(seconds(calls[index]))
    return [own[1:] for own in times]


def ratio(times: list[float], others: list[float], digits: int = 1, unit: str = "") -> str:
    """The median of the per-round ratios, and their range."""
    ratios = sorted(one / other for one, other in zip(times, others, strict=True))
    return f"{median(ratios):.{digits}f}{unit} ({ratios[0]:.{digits}f}-{ratios[-1]:.{digits}f})"
