"""VisionZip: the tokens that the vision encoder attends to stay, and the rest are merged."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch.nn.functional import normalize

from ...utils.checks import InputError
from ..batching import take
from .budget import Step
from .merging import nearest_centre
from .schedule import Scheduled
from .scoring import BatchChoice, BatchStep, BatchView
from .tile_choice import choose_by_tile

CONTEXTUAL = 10 / 64  # the paper's share of merged tokens among those that remain


@dataclass(frozen=True, kw_only=True)
class VisionZip(Scheduled):
    """Before the first layer, keep the tokens that the vision encoder attends to most, and merge the rest by key.

    Yang et al., "VisionZip: Longer is Better but Not Necessary in Vision Language Models", CVPR 2025,
    https://arxiv.org/abs/2412.04467.

    Args:
        keep: By default a third of the tokens remain.
        as_published: As the authors do, choose in each tile, keep its class token, and add the mean of a cluster's
            other tokens to its target, before the projector. This is the default, except on the retrieval model.
            If false, all of a row's tokens compete, and a cluster becomes its mean.
    """

    method: ClassVar[str] = "visionzip"
    needs_question: ClassVar[bool] = False
    ratio: ClassVar[float] = 1 / 3
    needs_attention_stats: ClassVar[bool] = True
    published_flags: ClassVar[tuple[str, ...]] = ("renumber_positions", "as_published")
    renumber_positions: bool | None = None  # type: ignore[assignment]  # until a model fills it in
    as_published: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_flags("as_published")

    def with_flags_filled(self, *, refused: Collection[str] = ()) -> Self:
        """A subclass's own `choose` gives a `Choice`, which can only merge by means."""
        is_by_row = type(self).choose is not Scheduled.choose
        return super().with_flags_filled(refused=[*refused, "as_published"] if is_by_row else refused)

    def step(self, layer: int, remaining: int, live: int) -> Step:
        clusters = round(CONTEXTUAL * remaining)
        kept = remaining - clusters
        return Step(layer, kept, live - kept if clusters else 0, clusters)

    def choose_batch(self, step: BatchStep, view: BatchView) -> BatchChoice:
        if view.attention_stats is None:
            raise InputError("VisionZip needs the tower's attention. Pass pixel_values, not encoded images.")
        if self.as_published is not False:
            return choose_by_tile(step, view, view.attention_stats)
        best = view.visual.ranking(view.attention_stats[..., 0])
        if not step.clusters.any():
            return BatchChoice.without_merging(best)
        rest_sorted = best.values.masked_fill(best.first(step.kept), -1).argsort(stable=True)
        order = best.with_values(best.values.gather(1, rest_sorted))
        merged = order.span(step.kept, step.merged)
        spacings, centres = merged.divisor // best.column(step.clusters).clamp(min=1), best.span(0, step.clusters)
        counted = torch.arange(centres.values.shape[1], device=spacings.device)
        centres = centres.with_values(centres.masked(counted * spacings, 0))
        keys = normalize(take(view.attention_stats[..., 1:], merged.values), dim=2)
        clusters = nearest_centre(-keys.bmm(take(keys, centres.values).mT), centres)
        return BatchChoice(order, merged.with_values(clusters), centres.select(merged.values))
