"""What a tower's attention says about its patches. Fused attention gives no weights, so one layer's are made again."""

import torch
from torch import Tensor, nn

from ..pruning.batching import chunk_size

QUERIES_AT_ONCE = 64  # at least


@torch.no_grad()
def tower_cues(
    layer: nn.Module, inputs: Tensor, has_class_token: bool, norm: str = "layer_norm1", real: Tensor | None = None
) -> Tensor:
    """For an encoder layer and its `inputs` (images, patches, hidden), give (images, patches, 1 + head_dim).

    First comes the attention that a patch gets from the class token, or else from all patches. Then comes its key.
    Both are means over the heads. `norm` names the layer's norm before its attention. `real` (images, patches) is
    false on padding.
    """
    attention, cues = layer.get_submodule("self_attn"), []
    at_once = chunk_size(inputs.device, inputs[0].numel())
    for start in range(0, len(inputs), at_once):
        states = layer.get_submodule(norm)(inputs[start : start + at_once])
        queries, keys = (
            attention.get_submodule(name)(part).float().unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
            for name, part in (("q_proj", states[:, :1] if has_class_token else states), ("k_proj", states))
        )  # (images, heads, patches, head_dim)
        own = None if real is None else real[start : start + at_once].to(keys.device)
        cues.append(torch.cat([attention_received(queries, keys, own)[..., None], keys.mean(1)], dim=2))
    return torch.cat(cues)


def attention_received(queries: Tensor, keys: Tensor, real: Tensor | None = None) -> Tensor:
    """From (images, heads, patches, head_dim), each patch's mean weight over heads and queries: (images, patches).

    `real` (images, patches) is false on the padding of both.
    """
    images, heads, patches, head_dim = keys.shape
    at_once = max(QUERIES_AT_ONCE, chunk_size(keys.device, images * heads * patches))
    scaled, transposed = (queries * head_dim**-0.5).flatten(0, 1), keys.flatten(0, 1).mT
    received = keys.new_zeros(images, patches)
    for start in range(0, queries.shape[2], at_once):
        logits = scaled[:, start : start + at_once].bmm(transposed).view(images, heads, -1, patches)
        if real is None:
            received += logits.softmax(3).sum((1, 2))
        else:
            weights = logits.masked_fill_(~real[:, None, None], -torch.inf).softmax(3).sum(1)
            received += weights.masked_fill(~real[:, start : start + at_once, None], 0).sum(1)
    return received / (heads * (queries.shape[2] if real is None else real.sum(1, keepdim=True)))
