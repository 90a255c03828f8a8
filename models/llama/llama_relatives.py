"""The other language models that LLaVA checkpoints have: Mistral and Qwen2."""

from typing import Any

from transformers import MistralModel, PreTrainedConfig, Qwen2Model
from transformers.models.mistral.modeling_mistral import MistralAttention, MistralDecoderLayer, MistralRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention, Qwen2DecoderLayer, Qwen2RotaryEmbedding

from .modeling_llama import LeanLlamaModel
from .pruning_decoder import PruningDecoder
from .pruning_layer import PruningAttention, PruningLayer


class LeanMistralAttention(PruningAttention, MistralAttention):
    pass


class LeanMistralDecoderLayer(PruningLayer, MistralDecoderLayer):
    attention_class = LeanMistralAttention


class LeanMistralModel(PruningDecoder, MistralModel):
    layer_class, rotary_class = LeanMistralDecoderLayer, MistralRotaryEmbedding
    _no_split_modules = ["LeanMistralDecoderLayer"]  # noqa: RUF012


class LeanQwen2Attention(PruningAttention, Qwen2Attention):
    pass


class LeanQwen2DecoderLayer(PruningLayer, Qwen2DecoderLayer):
    attention_class = LeanQwen2Attention


class LeanQwen2Model(PruningDecoder, Qwen2Model):
    layer_class, rotary_class = LeanQwen2DecoderLayer, Qwen2RotaryEmbedding
    _no_split_modules = ["LeanQwen2DecoderLayer"]  # noqa: RUF012


DECODERS: dict[str, Any] = {"llama": LeanLlamaModel, "mistral": LeanMistralModel, "qwen2": LeanQwen2Model}


def lean_decoder(config: PreTrainedConfig) -> PruningDecoder:
    return DECODERS[config.model_type]._from_config(config)
