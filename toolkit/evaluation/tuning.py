"""Finding the fastest settings that keep a share of the score, and checking them on questions kept aside."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from random import Random
from typing import NamedTuple

from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.pruning.downscale import Downscale
from leanvlm.models.pruning.methods import Pruning
from leanvlm.models.pruning.settings import NoPruning, PruningSettings
from leanvlm.utils.checks import InputError

from ..storage.files import Json
from .evaluator import Evaluator
from .questions import Question, by_group, by_image, spread_sample
from .scoreboard import quality, speed
from .stage_search import Stage, find_stage
from .timing import Candidate

CONFIRMED, TOO_FEW, REFUTED, STOCK = "confirmed", "too few questions", "refuted", "stock"
LEAST_GAIN = 1.05  # a smaller speed-up is within the noise of a few timings

FOR_TILES = (
    {"method": "downscale", "tiles": 1},
    {"method": "none", "tower": {"tiles": 2, "merge_below": 0.1, "merge_scenes_below": 0.3}},
    {"method": "downscale", "tiles": 2},
    {"method": "downscale", "tiles": 3},
)
TOWERS = ({"pixelprune": True}, {"merge_below": 0.04}, {"detail_loss": 0.025, "merge_below": 0.04})
FOR_WHOLE_IMAGES = tuple(
    {"method": method, "keep": keep} for keep in (0.1, 0.2, 0.33, 0.5, 0.7) for method in ("sparsevlm", "visionzip")
)


class Tuned(NamedTuple):
    name: str
    settings: PruningSettings
    verdict: str
    tried: list[Json]  # from the fastest on; the last is the choice, unless that is the stock model


def baselines(config: PrunedConfigMixin) -> list[PruningSettings]:
    """What `eval` compares by default."""
    downscaled = [Downscale(tiles=tiles) for tiles in (2, 1) if config.tiled]
    return [*map(config.pruning_settings, (config.pruning, *downscaled))]


def usual_candidates(config: PrunedConfigMixin) -> list[PruningSettings]:
    towers = [{"method": "none", "tower": tower} for tower in TOWERS]
    return _accepted(config, [{"method": "auto"}, *(FOR_TILES if config.tiled else FOR_WHOLE_IMAGES), *towers])


def stage_candidates(config: PrunedConfigMixin, stage: Stage) -> list[PruningSettings]:
    """The stage alone, and after each of the vision encoder's savings that the model has."""
    own = stage.settings(config.text_config.num_hidden_layers).to_dict()
    of_auto = [auto.tower for auto in _accepted(config, [{"method": "auto"}])]
    return _accepted(config, [own | {"tower": tower} for tower in (None, *of_auto, *TOWERS)])


def _accepted(config: PrunedConfigMixin, requests: Iterable[Pruning]) -> list[PruningSettings]:
    """Without repeats, and without what the model refuses, such as a budget that so few layers cannot meet."""
    accepted = []
    for request in requests:
        with suppress(InputError):
            accepted.append(config.pruning_settings(request))
    return [*dict.fromkeys(accepted)]


def split_questions(questions: Sequence[Question]) -> tuple[list[Question], list[Question]]:
    """Halves to search on and to check on. They share no image, and each has its part of every file."""
    halves: tuple[list[Question], list[Question]] = [], []
    images = by_image(questions)
    if len(images) < 2:
        raise InputError("All questions are about one image, so none is left to check on. Give at least two images.")
    Random(0).shuffle(images)
    groups = list(by_group(questions))
    for turn, own in enumerate(sorted(images, key=lambda own: groups.index(own[0].group))):
        halves[turn % 2].extend(own)
    return halves


def tune_stage(evaluator: Evaluator, questions: Sequence[Question], target: float) -> tuple[Stage, Json] | None:
    """Find a stage on one half. With it comes its `quality` on the other half, with the stock vision encoder."""
    search, check = split_questions(questions)
    if (stage := find_stage(evaluator, search, target)) is None:
        return None
    alone = evaluator.candidate("stage", stage.settings(evaluator.model.config.text_config.num_hidden_layers))
    return stage, _measured(evaluator, alone, check)


def _measured(evaluator: Evaluator, candidate: Candidate, asked: Sequence[Question]) -> Json:
    replies = evaluator.replies([evaluator.stock, candidate], asked)
    return quality(asked, replies[candidate.name], replies[evaluator.stock.name])


def tune(
    evaluator: Evaluator, candidates: Sequence[Candidate], questions: Sequence[Question], target: float, timed: int
) -> Tuned:
    """Take the fastest candidate that reaches `target` on one half, unless the other half proves that it does not."""
    search, check = split_questions(questions)
    times = evaluator.times([evaluator.stock, *candidates], spread_sample(search, timed))
    tried = []
    for candidate in sorted(candidates, key=lambda one: sum(times[one.name])):
        trial = {"name": candidate.name, **speed(times[candidate.name], times[evaluator.stock.name])}
        if trial["speedup"]["value"] < LEAST_GAIN:
            break
        tried.append(trial)
        trial["search"] = _measured(evaluator, candidate, search)
        if trial["search"]["share"] is None:
            raise InputError(
                "The stock model gets none of the searched questions right, so there is no score to keep. "
                "Check the answers and the metric, or remove the answers to compare with the stock model's replies."
            )
        if trial["search"]["share"]["value"] >= target:
            trial["check"] = _measured(evaluator, candidate, check)
            trial["verdict"] = verdict(trial["check"]["share"], target)
            if trial["verdict"] != REFUTED:
                return Tuned(candidate.name, candidate.settings or NoPruning(), trial["verdict"], tried)
    return Tuned("none", NoPruning(), STOCK, tried)


def verdict(share: dict[str, float] | None, target: float) -> str:
    if share is None or share["low"] < target <= share["high"]:
        return TOO_FEW
    return CONFIRMED if share["low"] >= target else REFUTED
