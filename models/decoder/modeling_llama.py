"""Llama, Mistral, Qwen2 and Qwen3 with decoder layers that prune."""

from transformers import LlamaModel, MistralModel, PreTrainedConfig, Qwen2Model, Qwen3Model
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaRotaryEmbedding
from transformers.models.mistral.modeling_mistral import MistralAttention, MistralDecoderLayer, MistralRotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention, Qwen2DecoderLayer, Qwen2RotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3DecoderLayer, Qwen3RotaryEmbedding

from .pruning_decoder import PruningDecoder
from .pruning_layer import PruningAttention, PruningLayer


class LeanLlamaAttention(PruningAttention, LlamaAttention):
    pass


class LeanLlamaDecoderLayer(PruningLayer, LlamaDecoderLayer):
    """A `LlamaDecoderLayer` that can shorten its own output. It has the stock weights, and keeps no state."""

    attention_class, has_llama_block = LeanLlamaAttention, True


class LeanLlamaModel(PruningDecoder, LlamaModel):
    """A `LlamaModel` that prunes the tokens of `visual_mask`. With nothing to prune, it runs the stock `forward`."""

    layer_class, rotary_class = LeanLlamaDecoderLayer, LlamaRotaryEmbedding
    _no_split_modules = ["LeanLlamaDecoderLayer"]


class LeanMistralAttention(PruningAttention, MistralAttention):
    pass


class LeanMistralDecoderLayer(PruningLayer, MistralDecoderLayer):
    attention_class, has_llama_block = LeanMistralAttention, True


class LeanMistralModel(PruningDecoder, MistralModel):
    layer_class, rotary_class = LeanMistralDecoderLayer, MistralRotaryEmbedding
    _no_split_modules = ["LeanMistralDecoderLayer"]


class LeanQwen2Attention(PruningAttention, Qwen2Attention):
    pass


class LeanQwen2DecoderLayer(PruningLayer, Qwen2DecoderLayer):
    attention_class, has_llama_block = LeanQwen2Attention, True


class LeanQwen2Model(PruningDecoder, Qwen2Model):
    layer_class, rotary_class = LeanQwen2DecoderLayer, Qwen2RotaryEmbedding
    _no_split_modules = ["LeanQwen2DecoderLayer"]


class LeanQwen3Attention(PruningAttention, Qwen3Attention):
    pass


class LeanQwen3DecoderLayer(PruningLayer, Qwen3DecoderLayer):
    attention_class, has_llama_block = LeanQwen3Attention, True


class LeanQwen3Model(PruningDecoder, Qwen3Model):
    layer_class, rotary_class = LeanQwen3DecoderLayer, Qwen3RotaryEmbedding
    _no_split_modules = ["LeanQwen3DecoderLayer"]


DECODERS: dict[str, type[PruningDecoder]] = {
    "llama": LeanLlamaModel,
    "mistral": LeanMistralModel,
    "qwen2": LeanQwen2Model,
    "qwen3": LeanQwen3Model,
}


def lean_decoder(config: PreTrainedConfig) -> PruningDecoder:
    return DECODERS[config.model_type]._from_config(config)
