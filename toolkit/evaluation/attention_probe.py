"""Reading the attention that a prompt's last token pays to the image, in every layer and head."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from transformers import BatchFeature

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.pruning.budget import Plan, Step
from leanvlm.models.pruning.schedule import BetweenLayers
from leanvlm.models.pruning.scoring import BatchStep, BatchView, rater_attention, with_heads

from ..runtime.hardware import to_model


@dataclass(frozen=True, kw_only=True)
class AttentionProbe(BetweenLayers):
    """Has a stage after every layer, which keeps all tokens and adds its attention to `seen`. For one call."""

    method: ClassVar[str] = "attention probe"
    seen: list[Tensor] = field(default_factory=list, compare=False)

    def plan(self, tokens: int, depth: int) -> Plan:
        return tuple(Step(layer, tokens) for layer in range(depth))

    def batch_scores(self, step: BatchStep, view: BatchView) -> Tensor:
        by_head = torch.cat([rater_attention(with_heads(view, [head])) for head in range(view.queries.shape[1])])
        self.seen.append(by_head.cpu())
        return by_head[:1]


@torch.no_grad()
def last_token_attention(model: PrunedHead, inputs: BatchFeature) -> Tensor:
    """For one prompt: (layers, heads, visual tokens). Attention stays fused, and no L x L matrix is made."""
    probe = AttentionProbe()
    model(**to_model(inputs, model), pruning=probe, use_cache=False, logits_to_keep=1)
    return torch.stack(probe.seen)
