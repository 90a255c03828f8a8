"""InternVL with a pruning language model. Its processor gives each tile, and each frame of a video, as an image."""

from collections.abc import Sequence
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from transformers.models.internvl import modeling_internvl as stock

from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like, read_older_names
from ..llava.llava_backbone import LlavaBackbone
from ..vision.attention_stats import attention_received
from ..vision.image_output import LeanImageOutput
from ..vision.vision_encoder import MediaInput
from .configuration_internvl import LeanInternVLConfig


class LeanInternVLModel(LlavaBackbone, stock.InternVLModel):
    """An `InternVLModel` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanInternVLConfig
    image_options = ("vision_feature_layer", "vision_feature_select_strategy")
    unread_inputs = ("image_sizes",)
    forward = forward_like(stock.InternVLModel)
    projector_class = stock.InternVLMultiModalProjector
    _no_split_modules = ["InternVLVisionEmbeddings"]

    def token_counts(self, items: Sequence[MediaInput], output: LeanImageOutput) -> list[int]:
        """The output may hold all tiles in one tensor."""
        return [sum(super().token_counts(items, output)) // len(items)] * len(items)

    @torch.no_grad()
    def tile_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> Tensor:
        """A token gets the mean of the patches that the pixel shuffle joins in it."""
        index = max(self.option("vision_feature_layer", media) % len(hidden_states) - 1, 0)
        layer = self.vision_tower.encoder.layer[index]
        stats = torch.cat([_patch_stats(layer, tile) for tile in hidden_states[index].split(1)])[:, 1:]
        square = stats.mT.unflatten(2, (isqrt(stats.shape[1]), -1))  # (tiles, 1 + head_dim, rows, columns)
        return avg_pool2d(square, round(1 / self.config.downsample_ratio)).flatten(2).mT


def _patch_stats(layer: stock.InternVLVisionLayer, inputs: Tensor) -> Tensor:
    """`compute_attention_stats` for a layer that may normalize its queries and keys."""
    attention, states = layer.attention, layer.layernorm_before(inputs)
    queries, keys = (
        part.float().unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        for part in (attention.q_norm(attention.q_proj(states[:, :1])), attention.k_norm(attention.k_proj(states)))
    )
    return torch.cat([attention_received(queries, keys)[..., None], keys.mean(1)], dim=2)


class LeanInternVLForConditionalGeneration(PrunedGenerationMixin, stock.InternVLForConditionalGeneration, PrunedHead):
    """An `InternVLForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanInternVLConfig
    closing_tokens = 1
    forward = forward_like(stock.InternVLForConditionalGeneration)

    def __init__(self, config: LeanInternVLConfig) -> None:
        self.build(config, LeanInternVLModel)


read_older_names(LeanInternVLForConditionalGeneration, "llava")
read_older_names(LeanInternVLModel, "LlavaModel")
