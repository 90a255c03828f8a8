"""Finding the layers and heads in which a model reads the image, and how many tokens it needs after them."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from leanvlm.models.pruning.sparsevlm import SparseVLM
from leanvlm.utils.checks import InputError

from .evaluator import Evaluator
from .questions import Question, by_group, by_image, spread_sample

PROBED = 12  # questions whose attention is measured
SPARE_PROMPTS = ("Describe the image.", "What is written here?")  # to compare with, if all questions are the same
READING = 0.5  # a head reads if its question dependence is at least this share of the largest
LAYERS_TRIED = 3
SHARES = (0.15, 0.3, 0.5, 0.7)  # of the visual tokens, that a stage leaves
IMAGES_AT_ONCE = 4  # for each process. After so many, a stage that has changed too many replies is given up


class Stage(NamedTuple):
    """After `layer`, the `share` of the visual tokens stays to which the last token attends most in `heads`."""

    layer: int
    heads: tuple[int, ...]
    share: float

    def keep(self, depth: int) -> float:
        return ceil(1000 * (self.layer + 1 + self.share * (depth - self.layer - 1)) / depth) / 1000

    def settings(self, depth: int) -> SparseVLM:
        return SparseVLM(
            keep=self.keep(depth), pruning_loc=[self.layer], heads=[self.heads], last_token_rates=True, merge_flag=False
        )


def find_stage(evaluator: Evaluator, questions: Sequence[Question], target: float) -> Stage | None:
    """The cheapest stage with which a share `target` of the replies stay the stock model's. No answer is read."""
    config = evaluator.model.config
    depth, changed = config.text_config.num_hidden_layers, list[Question]()
    try:
        config.pruning_settings(Stage(0, (0,), SHARES[0]).settings(depth))
    except InputError:  # the model has no stages between its layers
        return None
    for stage in possible_stages(question_dependence(evaluator, questions)):
        if _agrees(evaluator, stage.settings(depth), questions, target, changed):
            return stage
    return None


def question_dependence(evaluator: Evaluator, questions: Sequence[Question]) -> Tensor:
    """The mean L1 distance between the last token's attention to one image under two questions: (layers, heads)."""

    def distance(question: Question) -> list[list[float]]:
        own, other = map(evaluator.attention, (question, replace(question, prompt=_other_prompt(question, questions))))
        return (own - other).abs().sum(2).tolist()

    sample = spread_sample(questions, ceil(PROBED / len(by_group(questions))))
    return torch.tensor(evaluator.map(sample, distance, "measuring attention")).mean(0)


def _other_prompt(question: Question, questions: Sequence[Question]) -> str:
    """One about the same image if there is one, or else one of the same file, or else any."""
    others = [other for other in questions if other.prompt != question.prompt]
    Random(question.image_digest).shuffle(others)
    others.sort(key=lambda other: (other.image_digest != question.image_digest, other.group != question.group))
    return others[0].prompt if others else next(spare for spare in SPARE_PROMPTS if spare != question.prompt)


def possible_stages(dependence: Tensor) -> list[Stage]:
    """After each of the first layers that have heads that read, with each of `SHARES`. The cheapest comes first."""
    depth, reads = len(dependence), (dependence >= READING * dependence.max()) & (dependence > 0)
    layers = [layer for layer in range(depth - 1) if reads[layer].any()][:LAYERS_TRIED]
    stages = [Stage(layer, (*reads[layer].nonzero()[:, 0].tolist(),), share) for layer in layers for share in SHARES]
    return sorted(stages, key=lambda stage: stage.keep(depth))


def _agrees(
    evaluator: Evaluator, settings: SparseVLM, questions: Sequence[Question], target: float, changed: list[Question]
) -> bool:
    """`changed` gathers the questions whose replies changed. They are asked first, since they are likely to again."""
    candidate, allowed = evaluator.candidate("stage", settings), (1 - target) * len(questions) + 1e-9
    images = by_image([question for question in questions if question not in changed])
    at_once = IMAGES_AT_ONCE * evaluator.processes.size
    later = [
        [one for own in images[start : start + at_once] for one in own] for start in range(0, len(images), at_once)
    ]
    for asked in filter(None, [[*changed], *later]):
        replies = evaluator.replies([evaluator.stock, candidate], asked)
        for question, own, stock in zip(asked, replies[candidate.name], replies[evaluator.stock.name], strict=True):
            loss = 1 - question.agree(own["text"], stock["text"])
            allowed -= loss
            if loss and question not in changed:
                changed.append(question)
        if allowed < 0:
            return False
    return True
