"""A vision encoder's layers that run each tile through one graph."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...vision.group_encoding import FusedLayers
from ..calibration_images import calibration_tiles
from ..static_int8 import calibrated_layers
from .compiling import compiled_once
from .encoder_graph import encoder_graph
from .library import ov

GROUPS = 32  # a tile is padded to a multiple of this, since each new length takes kernels of its own
HIDDEN = -1e9  # the bias on padding


class CompiledLayers(FusedLayers):
    """Those of an Idefics3 `tower`. For one thread at a time."""

    def __init__(self, tower: Any) -> None:
        super().__init__(tower.encoder.layers)
        self.config, self._embeddings = tower.config, [tower.embeddings]  # in a list, so that it is no child

    @cached_property
    def request(self) -> ov.InferRequest:
        (embeddings,), config = self._embeddings, self.config
        weights, side = [*embeddings.parameters(), *self.parameters()], embeddings.num_patches_per_side

        @torch.no_grad()
        def build() -> ov.Model:
            tiles = calibration_tiles(config.image_size).to(weights[0])
            states = embeddings(tiles, torch.ones(len(tiles), side, side, dtype=torch.bool))
            return encoder_graph(calibrated_layers(self, states), config)

        return compiled_once(build, weights[0].dtype, weights, config.to_json_string()).create_infer_request()

    def run_tile(self, states: Tensor, bias: Tensor, depths: Collection[int]) -> dict[int, Tensor]:
        count, spare = len(states), -len(states) % GROUPS
        inputs = np.pad(states.float().numpy(), ((0, spare), (0, 0)))
        hidden = np.pad(bias.float().numpy(), [(0, 0)] * 3 + [(0, spare)], constant_values=HIDDEN)
        outputs = self.request.infer([inputs, hidden], share_inputs=True, share_outputs=True)
        return {
            depth: torch.from_numpy(outputs[depth - len(self) + 1][:count]).to(states, copy=True) for depth in depths
        }
