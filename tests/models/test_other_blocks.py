"""A language model that is not Llama computes what its own classes do, or is refused."""

import pytest
import torch
from transformers import Gemma2Config, Gemma2Model, GraniteConfig
from transformers.models.gemma2 import modeling_gemma2 as gemma
from transformers.models.granite import modeling_granite as granite

from leanvlm import InputError
from leanvlm.models.decoder.batch_layout import Packing
from leanvlm.models.decoder.pruning_decoder import PruningDecoder
from leanvlm.models.decoder.pruning_layer import PruningAttention, PruningLayer
from tests.toys import assert_close

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}


def test_a_layer_runs_its_own_block_on_packed_rows():
    class Attention(PruningAttention, granite.GraniteAttention):
        pass

    class Layer(PruningLayer, granite.GraniteDecoderLayer):
        attention_class = Attention

    config = GraniteConfig(**SIZES, residual_multiplier=0.3, attention_multiplier=2.0, attn_implementation="sdpa")
    torch.manual_seed(0)
    ours, stock, states = Layer(config, 0), granite.GraniteDecoderLayer(config, 0), torch.randn(2, 5, 16)
    ours.load_state_dict(stock.state_dict())
    rotation = granite.GraniteRotaryEmbedding(config)(states, torch.arange(5)[None])
    packed = ours(states, position_embeddings=rotation, packing=Packing(torch.arange(8), 2, 5))
    assert_close(packed.flatten(0, 1)[:8], stock(states, position_embeddings=rotation).flatten(0, 1)[:8])


def test_gemma_is_refused():
    class Attention(PruningAttention, gemma.Gemma2Attention):
        pass

    class Layer(PruningLayer, gemma.Gemma2DecoderLayer):
        attention_class = Attention

    class Model(PruningDecoder, Gemma2Model):
        layer_class, rotary_class = Layer, gemma.Gemma2RotaryEmbedding

    with pytest.raises(InputError, match="'gemma2' language model is not known to attend as Llama does"):
        Model(Gemma2Config(**SIZES, num_hidden_layers=1, vocab_size=9))
