"""The layers of CLIP and SigLIP, able to run on groups of patches. Without `tile_batches` they are the stock ones."""

from functools import cache, partial
from math import pi, sqrt
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import GELUTanh
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPEncoder, CLIPEncoderLayer
from transformers.models.siglip.modeling_siglip import SiglipAttention, SiglipEncoderLayer
from transformers.models.siglip2.modeling_siglip2 import Siglip2Attention, Siglip2EncoderLayer

from .frame_reuse import FrameBatches
from .tile_batches import TileBatches

GELU_SLOPE, GELU_CUBIC = sqrt(8 / pi), 0.044715


class GroupAttentionMixin:
    """Goes before a stock attention class. Given `tile_batches`, the input is the groups of some tiles in a row."""

    def forward(
        self: Any,  # with the modules of whichever stock class follows
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        tile_batches: TileBatches | FrameBatches | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor | None]:
        if tile_batches is None:
            return super().forward(hidden_states, attention_mask, **kwargs)  # type: ignore[misc]

        own = partial(attend, scale=self.scale, dropout=self.dropout if self.training else None)
        projections = self.q_proj, self.k_proj, self.v_proj
        projected = (project(hidden_states)[0].unflatten(1, (-1, self.head_dim)) for project in projections)
        return self.out_proj(tile_batches.attend(own, *projected).flatten(1)[None]), None


class GroupLayerMixin:
    """Goes before a stock layer. A CPU's kernel for the tanh approximation of GELU is slow, so groups do without it."""

    attention_class: ClassVar[type]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.self_attn = self.attention_class(config)

    def forward(self: Any, hidden_states: Tensor, attention_mask: Tensor | None, **kwargs: object) -> Tensor:
        if not (hidden_states.is_cpu and "tile_batches" in kwargs and isinstance(self.mlp.activation_fn, GELUTanh)):
            return super().forward(hidden_states, attention_mask, **kwargs)  # type: ignore[misc]
        states = hidden_states + self.self_attn(self.layer_norm1(hidden_states), attention_mask, **kwargs)[0]
        return states + self.mlp.fc2(fast_gelu(self.mlp.fc1(self.layer_norm2(states))))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, dropout: float | None = None
) -> Tensor:
    """Never flash attention's own kernel, which takes no bias. Only training has a `dropout`."""
    is_plain = dropout is None and not torch.compiler.is_compiling()
    if queries.is_cpu and queries.dtype == torch.bfloat16 and is_plain and _has_slow_sdpa():
        return attend_head_by_head(queries, keys, values, bias, scale)
    return scaled_dot_product_attention(queries, keys, values, bias, dropout or 0.0, scale=scale)


@cache
def _has_slow_sdpa() -> bool:
    """Without AMX, SDPA's products on bfloat16 can be several times slower than the plain ones of oneDNN."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def attend_head_by_head(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """SDPA for one tile, with a bias for each key. One head's scores fit a core's cache."""
    per_key = None if bias is None else bias.flatten()
    heads = zip(*(states[0].contiguous() for states in (queries * scale, keys, values)), strict=True)
    mixed = [linear(asked, known, per_key).softmax(1) @ own for asked, known, own in heads]
    return torch.stack(mixed, dim=1).transpose(0, 1)[None]


def fast_gelu(inputs: Tensor) -> Tensor:
    """In bfloat16 the exact GELU, which differs by less than 0.0005. In float32 the same function, by a sigmoid."""
    if inputs.dtype == torch.bfloat16:
        return torch.ops.aten.gelu_(inputs)
    if inputs.dtype != torch.float32 or inputs.requires_grad:
        return gelu(inputs, approximate="tanh")
    cubic = torch.addcmul(inputs.new_tensor(GELU_SLOPE), inputs, inputs, value=GELU_SLOPE * GELU_CUBIC).mul_(inputs)
    return inputs.mul_(cubic.sigmoid_())


class LeanCLIPAttention(GroupAttentionMixin, CLIPAttention):
    pass


class LeanCLIPEncoderLayer(GroupLayerMixin, CLIPEncoderLayer):
    attention_class = LeanCLIPAttention


class LeanSiglipAttention(GroupAttentionMixin, SiglipAttention):
    pass


class LeanSiglipEncoderLayer(GroupLayerMixin, SiglipEncoderLayer):
    attention_class = LeanSiglipAttention


class LeanSiglip2Attention(GroupAttentionMixin, Siglip2Attention):
    pass


class LeanSiglip2EncoderLayer(GroupLayerMixin, Siglip2EncoderLayer):
    attention_class = LeanSiglip2Attention


GROUP_LAYERS: dict[str, type[nn.Module]] = {
    "clip_vision_model": LeanCLIPEncoderLayer,
    "siglip_vision_model": LeanSiglipEncoderLayer,
    "siglip2_vision_model": LeanSiglip2EncoderLayer,
}


def has_group_layers(config: object) -> bool:
    return isinstance(config, PreTrainedConfig) and config.model_type in GROUP_LAYERS


def build_group_layers(tower: PreTrainedModel) -> None:
    """The last step of building a stock tower."""
    layer_class = GROUP_LAYERS[tower.config.model_type]
    encoder = cast(CLIPEncoder, tower.encoder)
    encoder.layers = nn.ModuleList(layer_class(tower.config) for _ in encoder.layers)
    tower._no_split_modules = {*(tower._no_split_modules or ()), layer_class.__name__}
    tower.post_init()
