"""The Llama decoder layer that scores, drops and recycles visual tokens."""

from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer

from .pruning_layer import PruningAttention, PruningLayer, Stage

__all__ = ["LeanLlamaAttention", "LeanLlamaDecoderLayer", "Stage"]


class LeanLlamaAttention(PruningAttention, LlamaAttention):
    pass


class LeanLlamaDecoderLayer(PruningLayer, LlamaDecoderLayer):
    """A `LlamaDecoderLayer` that can shorten its own output. It has the stock weights, and keeps no state."""

    attention_class = LeanLlamaAttention
