"""VisionZip: the tokens that the tower attends to stay, and the rest are merged."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import normalize

from .budget import Step
from .schedule import Scheduled
from .scoring import RowView, ranking
from .settings import Choice

CONTEXTUAL = 10 / 64  # the paper's share of merged tokens among those that remain


@dataclass(frozen=True, kw_only=True)
class VisionZip(Scheduled):
    """Before the first layer, keep the tokens that dominate the tower's attention, and merge the others by their keys.

    Yang et al., "VisionZip: Longer is Better but Not Necessary in Vision Language Models", CVPR 2025,
    https://arxiv.org/abs/2412.04467.

    Args:
        keep: By default a third of the tokens remain.
    """

    method: ClassVar[str] = "visionzip"
    ratio: ClassVar[float] = 1 / 3
    needs_cues: ClassVar[bool] = True

    def step(self, layer: int, remaining: int, live: int) -> Step:
        clusters = round(CONTEXTUAL * remaining)
        kept = remaining - clusters
        return Step(layer, kept, live - kept if clusters else 0, clusters)

    def choose(self, step: Step, view: RowView) -> Choice:
        if view.cues is None:
            raise ValueError("VisionZip needs the tower's attention. Pass pixel_values, not encoded images.")
        kept, rest = ranking(view.cues[:, 0]).tensor_split([step.kept])
        if not step.clusters:
            return Choice(kept, rest, merged=kept[:0], clusters=kept[:0], centres=kept[:0])
        rest = rest.sort().values
        numbers = torch.arange(step.clusters, device=rest.device)
        centres = numbers * (step.merged // step.clusters)  # evenly spaced
        keys = normalize(view.cues[rest, 1:], dim=1)
        clusters = (keys @ keys[centres].T).argmax(1).index_copy(0, centres, numbers)
        return Choice(kept, kept[:0], rest, clusters, rest[centres])
