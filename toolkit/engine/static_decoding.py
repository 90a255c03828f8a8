"""When the engine decodes from a static KV cache, and how large either kind of cache was after prefill."""

from collections.abc import Mapping
from importlib.util import find_spec
from threading import current_thread, main_thread

from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from leanvlm.models.decoder.pruning_decoder import linear_layers
from leanvlm.models.decoder.static_cache import LeanStaticLayer, keys_and_values

from ..runtime.hardware import device_of

COMPILED_ON = ("cuda", "xpu")  # where `generate` compiles the steps on a static cache to Triton kernels
LONG_ANSWER = 512  # the least `max_new_tokens` for which to wait for the compiler: a few such answers make up for it
DYNAMIC_OPTIONS = (
    *("cache", "past_key_values", "cache_implementation", "disable_compile"),  # the caller has chosen
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"),  # steps differ in their number of tokens
    *("custom_generate", "prefill_chunk_size", "output_attentions", "output_hidden_states"),
)


def static_options(model: PreTrainedModel, options: Mapping[str, object]) -> dict[str, str]:
    """What to add to a request's `generate` options: a static cache if compiling works and pays, else nothing."""
    is_worthwhile = _can_compile(model) and _suits(model, options)
    return {"cache_implementation": "static"} if is_worthwhile else {}


def _can_compile(model: PreTrainedModel) -> bool:
    """Whether a decoding step becomes one graph, for a prompt of any length."""
    text, quantizer = model.config.get_text_config(), getattr(model, "hf_quantizer", None)
    rope = (getattr(text, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        device_of(model).type in COMPILED_ON
        and find_spec("triton") is not None
        and current_thread() is main_thread()  # CUDA graphs belong to one thread, and every stream has a new one
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        and (model.tp_size or 1) == 1
        and (quantizer is None or quantizer.is_compileable)
        and text._attn_implementation in ("sdpa", "eager")
        and not getattr(text, "sliding_window", None)
        and not linear_layers(text)
        and "dynamic" not in rope  # it reads the positions on the host
    )


def _suits(model: PreTrainedModel, options: Mapping[str, object]) -> bool:
    """Whether the request decodes token by token, and long enough. A `compile_config` asks for it at any length."""
    defaults = options.get("generation_config") or model.generation_config

    def chosen(name: str) -> object:
        return options.get(name, getattr(defaults, name, None))

    if any(chosen(name) is not None and chosen(name) is not False for name in DYNAMIC_OPTIONS):
        return False
    if chosen("use_cache") is False or chosen("num_beams") not in (None, 1):
        return False
    tokens = chosen("max_new_tokens")
    return chosen("compile_config") is not None or (isinstance(tokens, int) and tokens >= LONG_ANSWER)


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
