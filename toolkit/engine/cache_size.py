"""How large the KV cache that `generate` returns was after prefill."""

from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from leanvlm.models.decoder.static_cache import LeanStaticLayer, keys_and_values


def prefill_cache_bytes(cache: Cache | None, new_tokens: int) -> int:
    """The bytes of one row's keys, values and recurrent states after prefill, without a static cache's free slots.

    Args:
        cache: As `generate` returned it.
        new_tokens: How many it generated. All but the last are in the cache.
    """
    size = 0
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, LinearAttentionLayer):
            states = *layer.conv_states.values(), *layer.recurrent_states.values()
            size += sum(state[:1].nbytes for state in states if state is not None)
            continue
        filled = int(layer.stage.filled if isinstance(layer, LeanStaticLayer) else layer.get_seq_length())
        size += sum(part[:1, :, new_tokens - 1 : filled].nbytes for part in keys_and_values(layer))
    return size
