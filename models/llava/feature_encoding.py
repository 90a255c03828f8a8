"""LLaVA's image features from CLIP or SigLIP, without the layers that come after them, and as one graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..graphs import UNCOMPILED
from ..vision.vision_encoder import MediaInput


def encode_features(
    tower: Any, projector: nn.Module, media: MediaInput, layers: int | Sequence[int], first: int
) -> BaseModelOutputWithPooling:
    """Of the `hidden_states`, only those of `layers` and of the one before the last of them are filled in.

    Args:
        first: The first of a tile's tokens that the projector gets.
    """
    graphs, count = media.graphs or UNCOMPILED, len(tower.encoder.layers) + 1
    depths = tuple(index % count for index in ([layers] if isinstance(layers, int) else layers))
    wanted = frozenset({*depths, max(max(depths) - 1, 0)} if media.options.get("output_hidden_states") else ())

    def run(pixels: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        states, found = graphs.call(_embedded, tower, pixels), dict[int, Tensor]()
        for depth in range(max(depths) + 1):
            states = graphs.call(_run_layer, tower.encoder.layers[depth - 1], states) if depth else states
            found |= {depth: states} if depth in depths or depth in wanted else {}
        features = graphs.call(_projected, projector, [found[depth][:, first:] for depth in depths])
        return features, {depth: found[depth] for depth in wanted}

    features, found = graphs.replay(("encoder", depths, first, wanted), run, media.pixels)
    hidden_states = tuple(found.get(depth, features[:0]) for depth in range(count)) if wanted else None
    return BaseModelOutputWithPooling(pooler_output=[*features], hidden_states=hidden_states)


def _embedded(tower: Any, pixels: Tensor) -> Tensor:
    states = tower.embeddings(pixels)
    return (tower.pre_layrnorm(states) if hasattr(tower, "pre_layrnorm") else states).contiguous()


def _run_layer(layer: nn.Module, states: Tensor) -> Tensor:
    return layer(states, None)


def _projected(projector: nn.Module, states: list[Tensor]) -> Tensor:
    return projector(torch.cat(states, dim=-1) if len(states) > 1 else states[0])
