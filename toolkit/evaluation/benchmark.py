"""Stock beside pruned. Every round runs all contenders in turn, and ratios are taken within a round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from .journal import Journal
from .timing import Contender, profile_request, time_request
from .workloads import Workload

Round = dict[str, dict[str, float]]  # contender -> part -> seconds


@dataclass(frozen=True)
class Benchmark:
    """The first contender is the baseline."""

    contenders: Sequence[Contender]
    workload: Workload
    batch: int
    new_tokens: int
    progress: Callable[[str], None]

    def run(self, rounds: int, journal: Journal) -> list[dict[str, Any]]:
        for contender in self.contenders:
            self.progress(f"warming up: {contender.name}")
            time_request(contender, partial(self.workload, [0]), min(2, self.new_tokens))
        profiles = [journal.result(f"profile of {one.name}", partial(self._profile, one)) for one in self.contenders]
        times = [journal.result(f"round {index + 1}", partial(self._round, index)) for index in range(rounds)]
        return [
            {"name": one.name, **profile, **summarise(times, one.name, self.contenders[0].name)}
            for one, profile in zip(self.contenders, profiles, strict=True)
        ]

    def _profile(self, contender: Contender) -> dict[str, Any]:
        self.progress(f"profiling: {contender.name}")
        return profile_request(contender, self.workload(range(self.batch)))

    def _round(self, index: int) -> Round:
        first = index % len(self.contenders)  # nobody always runs first
        order = [*self.contenders[first:], *self.contenders[:first]]
        times = {}
        for contender in order:
            self.progress(f"round {index + 1}: {contender.name}")
            times[contender.name] = time_request(contender, partial(self.workload, range(self.batch)), self.new_tokens)
        for row in range(self.batch if self.batch > 1 else 0):
            self.progress(f"round {index + 1}: row {row + 1} alone")
            for contender in order:
                alone = time_request(contender, partial(self.workload, [row]), 1)["language_model"]
                times[contender.name]["rows_alone"] = times[contender.name].get("rows_alone", 0.0) + alone
        return times


def summarise(rounds: Sequence[Round], name: str, baseline: str) -> dict[str, Any]:
    gains = [{part: times[baseline][part] / seconds for part, seconds in times[name].items()} for times in rounds]
    summary: dict[str, Any] = {
        "seconds": {part: spread(times[name][part] for times in rounds) for part in gains[0]},
        "speedup": {part: spread(gain[part] for gain in gains) for part in gains[0]},
    }
    if "rows_alone" in gains[0]:
        summary["batch_gain_over_rows_alone"] = spread(gain["language_model"] / gain["rows_alone"] for gain in gains)
    return summary


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1]}
