"""What a tower's attention says about its patches. Fused attention gives no weights, so one layer's are made again."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def tower_cues(layer: nn.Module, inputs: Tensor, has_class_token: bool, norm: str = "layer_norm1") -> Tensor:
    """For an encoder layer and its `inputs` (images, patches, hidden), give (images, patches, 1 + head_dim).

    First comes the attention that a patch gets from the class token, or else from all patches. Then comes its key.
    Both are means over the heads. `norm` names the layer's norm before its attention.
    """
    attention, cues = layer.get_submodule("self_attn"), []
    for states in layer.get_submodule(norm)(inputs):
        queries, keys = (
            attention.get_submodule(name)(part).float().unflatten(1, (-1, attention.head_dim)).transpose(0, 1)
            for name, part in (("q_proj", states[:1] if has_class_token else states), ("k_proj", states))
        )  # (heads, patches, head_dim)
        scaled = queries * keys.shape[-1] ** -0.5
        received = [(query @ key.T).softmax(1).mean(0) for query, key in zip(scaled, keys, strict=True)]
        cues.append(torch.cat([torch.stack(received).mean(0)[:, None], keys.mean(0)], dim=1))
    return torch.stack(cues)
