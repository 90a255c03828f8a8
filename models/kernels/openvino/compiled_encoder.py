"""A vision encoder's layers that run each tile through one graph."""

from collections.abc import Collection, Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...vision.group_encoding import FusedLayers
from .compiling import compiled_once
from .encoder_graph import encoder_graph
from .library import ov

GROUPS = 32  # a tile is padded to a multiple of this, since each new length takes kernels of its own
HIDDEN = -1e9  # the bias on padding


class CompiledLayers(FusedLayers):
    """For one thread at a time."""

    def __init__(self, layers: Iterable[nn.Module], config: PreTrainedConfig) -> None:
        super().__init__(layers)
        self.config = config
        self._weights = [one.detach() for one in self.parameters()]  # `stored_weight` shares their memory

    @cached_property
    def request(self) -> ov.InferRequest:
        build, weights = partial(encoder_graph, self, self.config), self._weights
        return compiled_once(build, weights[0].dtype, weights, self.config.to_json_string()).create_infer_request()

    def run_tile(self, states: Tensor, bias: Tensor, depths: Collection[int]) -> dict[int, Tensor]:
        count, spare = len(states), -len(states) % GROUPS
        inputs = np.pad(states.float().numpy(), ((0, spare), (0, 0)))
        hidden = np.pad(bias.float().numpy(), [(0, 0)] * 3 + [(0, spare)], constant_values=HIDDEN)
        outputs = self.request.infer([inputs, hidden], share_inputs=True, share_outputs=True)
        return {
            depth: torch.from_numpy(outputs[depth - len(self) + 1][:count]).to(states, copy=True) for depth in depths
        }
