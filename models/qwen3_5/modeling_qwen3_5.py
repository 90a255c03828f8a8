"""Qwen3.5, which leaves out visual tokens before its language model's first layer."""

from typing import Any, cast

from torch import Tensor
from transformers import Cache, Qwen3_5Config, Qwen3_5TextConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from ...utils.checks import InputError
from ..common.modeling_pruned import PrunedHead
from ..common.stock_likeness import forward_like
from ..decoder.batch_layout import Packing
from ..decoder.pruned_cache import CANNOT_GO_BACK
from ..decoder.pruning_layer import Rotation
from ..qwen_vl.qwen_backbone import QwenVLBackbone
from ..qwen_vl.qwen_decoder import QwenVLGenerationMixin
from .configuration_qwen3_5 import LeanQwen3_5Config
from .hybrid_decoder import HybridDecoder, HybridLayer, by_length


class LeanQwen3_5Attention(stock.Qwen3_5Attention):
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None,
        cache: Cache | None = None,
        packing: Packing | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Given a `packing`, it projects only real tokens. Each head's queries come with a gate for its output."""
        if packing is None:
            return super().forward(hidden_states, position_embeddings, attention_mask, cache=cache, **kwargs)
        queries, gates = self.q_proj(hidden_states).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        queries, keys, values = (
            packing.unpack(part).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for part in (queries.flatten(2), self.k_proj(hidden_states), self.v_proj(hidden_states))
        )  # (batch, heads, width, head_dim)
        queries, keys = stock.apply_rotary_pos_emb(self.q_norm(queries), self.k_norm(keys), *position_embeddings)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, stock.eager_attention_forward)
        kwargs |= {"dropout": self.attention_dropout if self.training else 0.0, "scaling": self.scaling}
        mixed, weights = attend(self, queries, keys, values, attention_mask, **kwargs)
        return self.o_proj(packing.pack(mixed.flatten(2)) * gates.flatten(2).sigmoid()), weights


class LeanQwen3_5GatedDeltaNet(stock.Qwen3_5GatedDeltaNet):
    def forward(
        self, hidden_states: Tensor, cache: Cache | None = None, packing: Packing | None = None, **kwargs: Any
    ) -> Tensor:
        if packing is None:
            return super().forward(hidden_states, cache=cache, **kwargs)
        return by_length(super().forward, self.layer_idx, hidden_states, packing, cache)


class LeanQwen3_5DecoderLayer(HybridLayer, stock.Qwen3_5DecoderLayer):
    def __init__(self, config: Qwen3_5TextConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if self.block_type == "linear_attention":
            self.linear_attn = LeanQwen3_5GatedDeltaNet(cast(Qwen3_5Config, config), layer_idx)
        else:
            self.self_attn = LeanQwen3_5Attention(self.self_attn.config, layer_idx)


class LeanQwen3_5TextModel(HybridDecoder, stock.Qwen3_5TextModel):
    layer_class, rotary_class = LeanQwen3_5DecoderLayer, stock.Qwen3_5TextRotaryEmbedding
    _no_split_modules = ["LeanQwen3_5DecoderLayer"]


class LeanQwen3_5Model(QwenVLBackbone, stock.Qwen3_5Model):
    """A `Qwen3_5Model` that prunes. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    config: LeanQwen3_5Config
    forward = forward_like(stock.Qwen3_5Model)
    encoder_class, decoder_class = stock.Qwen3_5VisionModel, LeanQwen3_5TextModel


class LeanQwen3_5ForConditionalGeneration(QwenVLGenerationMixin, stock.Qwen3_5ForConditionalGeneration, PrunedHead):
    """A `Qwen3_5ForConditionalGeneration` that prunes visual tokens by `config.pruning`."""

    config: LeanQwen3_5Config
    closing_tokens = 1
    accepts_loss_kwargs = True  # unlike the stock class, so that Trainer weighs accumulated batches by their labels
    forward = forward_like(stock.Qwen3_5ForConditionalGeneration)

    def __init__(self, config: LeanQwen3_5Config) -> None:
        self.build(config, LeanQwen3_5Model)

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> object:
        if (call := kwargs["model_kwargs"].get("generate_call")) and not call.is_stock:
            raise InputError(f"{CANNOT_GO_BACK} A rejected draft would need that. Leave out drafts and assistants.")
        return super()._get_candidate_generator(*args, **kwargs)
