"""Stock beside pruned. Every round runs all candidates in turn, and ratios are taken within a round."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from statistics import median

from leanvlm.conversions.loading import load_config
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.kernels.int8 import with_int8
from leanvlm.models.pruning.settings import NoPruning, PruningSettings
from leanvlm.processors.media.image_reading import read_image

from ..defaults import DEFAULT_QUESTION
from ..engine.engine import Engine
from ..engine.preprocessing import processor_for
from ..runtime.hardware import describe, dtype_name
from ..runtime.loader import Loader, at_revision
from ..runtime.pruning_choice import PruningChoice, named_settings, resumed_settings
from ..storage.files import Json
from ..storage.journal import Journal, read_journal
from .shapes import SHAPES, random_model
from .timing import Candidate, profile_request, stock_twin, time_request, weight_bytes
from .workloads import Workload, chat_workload, synthetic_workload, visual_tokens

Round = dict[str, dict[str, float]]  # candidate -> part -> seconds


@dataclass(frozen=True)
class Benchmark:
    """The first candidate is the baseline. `own_workloads` is for those, by name, whose processor does less."""

    candidates: Sequence[Candidate]
    workload: Workload
    batch: int
    new_tokens: int
    progress: Callable[[str], None]
    own_workloads: Mapping[str, Workload] = field(default_factory=dict)

    def run(self, rounds: int, journal: Journal) -> list[Json]:
        for candidate in self.candidates:
            self.progress(f"warming up: {candidate.name}")
            self._time(candidate, [0], min(2, self.new_tokens))
        profiles = [journal.result(f"profile of {one.name}", partial(self._profile, one)) for one in self.candidates]
        times = [journal.result(f"round {index + 1}", partial(self._round, index)) for index in range(rounds)]
        return [
            {"name": one.name, **profile, **summarise(times, one.name, self.candidates[0].name)}
            for one, profile in zip(self.candidates, profiles, strict=True)
        ]

    def _profile(self, candidate: Candidate) -> Json:
        self.progress(f"profiling: {candidate.name}")
        return profile_request(candidate, self._workload(candidate)(range(self.batch)))

    def _workload(self, candidate: Candidate) -> Workload:
        return self.own_workloads.get(candidate.name, self.workload)

    def _time(self, candidate: Candidate, rows: Sequence[int], new_tokens: int) -> dict[str, float]:
        return time_request(candidate, partial(self._workload(candidate), rows), new_tokens)

    def _round(self, index: int) -> Round:
        first = index % len(self.candidates)  # nobody always runs first
        order = [*self.candidates[first:], *self.candidates[:first]]
        times = {}
        for candidate in order:
            self.progress(f"round {index + 1}: {candidate.name}")
            times[candidate.name] = self._time(candidate, range(self.batch), self.new_tokens)
        for row in range(self.batch if self.batch > 1 else 0):
            self.progress(f"round {index + 1}: row {row + 1} alone")
            for candidate in order:
                alone = self._time(candidate, [row], 1)["language_model"]
                times[candidate.name]["rows_alone"] = times[candidate.name].get("rows_alone", 0.0) + alone
        return times


def run_benchmark(
    name: str,
    loader: Loader,
    choice: PruningChoice,
    say: Callable[[str], None],
    *,
    is_shape: bool,
    revision: str | None,
    image: str | None,
    question: str | None,
    batch: int,
    rounds: int,
    new_tokens: int,
    journal: Path | None,
) -> Json:
    """The report on a checkpoint, or on one of `SHAPES`."""
    picture = read_image(image or str(files("leanvlm") / "sample.png"))
    config: PrunedConfigMixin
    if is_shape:
        config, engine = SHAPES[name].config(), None
        config._attn_implementation = loader.options.get("attn_implementation")
        picture = picture.resize((not image and SHAPES[name].image_size) or picture.size)
    else:
        config = load_config(source := at_revision(name, revision))
        engine = Engine(source, NoPruning(), lazy=True, loader=loader)

    def workload_for(pruning: PruningSettings | None) -> Workload:
        if engine is None:
            return synthetic_workload(config, picture, pruning)
        return chat_workload(processor_for(engine.processor, config, pruning), picture, question or DEFAULT_QUESTION)

    workload = workload_for(None)
    dtype, inputs = engine.dtype if engine else loader.dtype_for(config), workload(range(batch))
    begun = read_journal(journal)
    settings = _chosen_settings(config, choice, begun["setup"].get("pruning", {}) if begun else {})
    visual = visual_tokens(config, inputs)
    setup = {
        "model": name,
        "random_weights": is_shape,
        "image": image,
        "visual_tokens": visual.tolist(),
        "text_tokens": (inputs["attention_mask"].sum(1) - visual).tolist(),
        "new_tokens": new_tokens,
        "pruning": {name: one.to_dict() for name, one in settings.items()},
        "hardware": describe(loader.device),
        "dtype": dtype_name(dtype),
        "revision": revision,
        "quantize": loader.quantize,
        **loader.speed_options,
        "versions": {name: version(name) for name in ("leanvlm", "torch", "transformers")},
    }
    done = Journal(journal, setup)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler logs every start and stop
    say(f"loading {name}")
    model = engine.model if engine else random_model(config, loader.device, dtype)
    model = with_int8(model) if loader.quantize else model
    candidates = [Candidate("stock", stock_twin(model)), *(Candidate(own, model, one) for own, one in settings.items())]
    workloads = {own: workload_for(one) for own, one in settings.items() if one.tower}
    results = Benchmark(candidates, workload, batch, new_tokens, say, workloads).run(rounds, done)
    return {**setup, "rounds": rounds, "weight_bytes": weight_bytes(model), "results": results}


def _chosen_settings(config: PrunedConfigMixin, choice: PruningChoice, stored: Json) -> dict[str, PruningSettings]:
    """A journal is finished with the settings that it has `stored`, and under their names."""
    chosen = choice.several(config) or [*map(config.pruning_settings, [*stored.values()] or [None])]
    named = named_settings(config, chosen)
    resumed = [resumed_settings(config, *pair) for pair in zip(stored.values(), named.values(), strict=False)]
    if len(stored) == len(named) and [one.to_dict() for one in resumed] == [*stored.values()]:
        return dict(zip(stored, resumed, strict=True))
    return named


def summarise(rounds: Sequence[Round], name: str, baseline: str) -> Json:
    gains = [{part: times[baseline][part] / seconds for part, seconds in times[name].items()} for times in rounds]
    summary: Json = {
        "seconds": {part: spread(times[name][part] for times in rounds) for part in gains[0]},
        "speedup": {part: spread(gain[part] for gain in gains) for part in gains[0]},
    }
    if "rows_alone" in gains[0]:
        summary["batch_gain_over_rows_alone"] = spread(gain["language_model"] / gain["rows_alone"] for gain in gains)
    return summary


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": median(ordered), "min": ordered[0], "max": ordered[-1]}
