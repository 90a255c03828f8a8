"""Telling quickly whether a loaded model still has the weights that something was computed with."""

from collections.abc import Hashable
from hashlib import sha256

import torch
from torch import Tensor, nn

from ..graphs import adapter_state

SAMPLED = 64  # values of each weight


def version_of(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def sample_of(weight: Tensor) -> Tensor:
    """A view of values from all over it. A write to `weight.data`, which is how PEFT merges, keeps the version."""
    return weight.detach().flatten()[:: weight.numel() // SAMPLED + 1]


class WeightStamp:
    """Weights as they are now."""

    def __init__(self, *weights: Tensor) -> None:
        self.versions = [*map(version_of, weights)]
        self.samples = [(view, view.clone()) for view in map(sample_of, weights)]

    def holds_for(self, *weights: Tensor) -> bool:
        return self.versions == [*map(version_of, weights)] and all(torch.equal(*pair) for pair in self.samples)


def model_stamp(model: nn.Module) -> Hashable:
    """It changes with the weights, and with the adapters that are in use. Offloaded and packed weights are not read."""
    weights = [one for one in model.parameters() if type(one.data) is Tensor and not one.is_meta]
    digest = sha256(repr((adapter_state(model), [version_of(one) for one in weights if one.is_cpu])).encode())
    for device in dict.fromkeys(one.device for one in weights):
        samples = torch.cat([sample_of(one) for one in weights if one.device == device])
        digest.update(samples.cpu().view(torch.uint8).numpy().data)
    return digest.digest()
