"""LLaVA's image features from CLIP or SigLIP, without the layers that come after them, and as one graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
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
    graphs, blocks = media.graphs or UNCOMPILED, [*tower.encoder.layers]
    count, is_plain = len(blocks) + 1, tower.config._attn_implementation == "sdpa" and not tower.training
    depths = tuple(index % count for index in ([layers] if isinstance(layers, int) else layers))
    wanted = frozenset({*depths, max(max(depths) - 1, 0)} if media.options.get("output_hidden_states") else ())

    def run(pixels: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        states, found = graphs.call(_embedded, tower, pixels), dict[int, Tensor]()
        for depth in range(max(depths) + 1):
            states = graphs.call(_run_layer, blocks[depth - 1], states, is_plain) if depth else states
            found |= {depth: states} if depth in depths or depth in wanted else {}
        features = graphs.call(_projected, projector, [found[depth][:, first:] for depth in depths])
        return features, {depth: found[depth] for depth in wanted}

    features, found = graphs.replay(("encoder", depths, first, wanted), run, media.pixels)
    hidden_states = tuple(found.get(depth, features[:0]) for depth in range(count)) if wanted else None
    return BaseModelOutputWithPooling(pooler_output=[*features], hidden_states=hidden_states)


def _embedded(tower: Any, pixels: Tensor) -> Tensor:
    states = tower.embeddings(pixels)
    return (tower.pre_layrnorm(states) if hasattr(tower, "pre_layrnorm") else states).contiguous()


def _run_layer(layer: Any, states: Tensor, is_plain: bool) -> Tensor:
    """The stock layer's arithmetic with less Python around it, unless offloading or a hook has changed the layer."""
    own = layer._modules
    if not is_plain or _is_wrapped(layer) or _is_wrapped(attention := own["self_attn"]):
        return layer(states, None)
    rows, shape, parts = states.flatten(0, 1), (*states.shape[:2], -1, attention.head_dim), attention._modules
    normed = own["layer_norm1"](rows)
    heads = [parts[name](normed).view(shape).transpose(1, 2) for name in ("q_proj", "k_proj", "v_proj")]
    mixed = scaled_dot_product_attention(heads[0], heads[1], heads[2], scale=attention.scale)
    rows = rows + parts["out_proj"](mixed.transpose(1, 2).reshape(len(rows), -1))
    return (rows + own["mlp"](own["layer_norm2"](rows))).view(states.shape)


def _is_wrapped(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or len(module._forward_hooks) + len(module._forward_pre_hooks) > 0


def _projected(projector: nn.Module, states: list[Tensor]) -> Tensor:
    return projector(torch.cat(states, dim=-1) if len(states) > 1 else states[0])
