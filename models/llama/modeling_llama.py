"""The Llama model that runs pruning layers."""

from transformers import LlamaModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from .decoder_layer import LeanLlamaDecoderLayer
from .pruning_decoder import LeanLlamaOutput, PruningDecoder, embed

__all__ = ["LeanLlamaModel", "LeanLlamaOutput", "embed"]


class LeanLlamaModel(PruningDecoder, LlamaModel):
    """A `LlamaModel` that prunes the tokens of `visual_mask`. With nothing to prune, it runs the stock `forward`."""

    layer_class, rotary_class = LeanLlamaDecoderLayer, LlamaRotaryEmbedding
    _no_split_modules = ["LeanLlamaDecoderLayer"]  # noqa: RUF012
