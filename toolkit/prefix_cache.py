"""Reusing the keys and values of a prompt's start, up to its last image, for a further question."""

from collections.abc import Hashable, Mapping
from copy import copy
from hashlib import sha256
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import BatchFeature, Cache, DynamicCache, DynamicLayer

from leanvlm.models.common.generation_pruned import LeanGenerateOutput
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.llama.pruned_cache import LeanCacheLayer
from leanvlm.models.llama.pruning_decoder import linear_layers
from leanvlm.models.llama.static_cache import keys_and_values
from leanvlm.models.lru_cache import LRUCache
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.vision.image_output import any_of

from .files import Json

OWN_PREFILL = (  # options of `generate` that bring a cache, or need the whole prompt to be run
    *("cache", "past_key_values", "cache_implementation", "generation_config", "custom_generate", "prompt_mask"),
    *("assistant_model", "prefill_chunk_size", "output_attentions", "output_hidden_states", "guidance_scale"),
)


class Prefix(NamedTuple):
    cache: Cache
    reports: tuple[RowReport, ...] | None


def generate_from_prefix(model: PrunedHead, inputs: BatchFeature, options: Json, store: LRUCache) -> LeanGenerateOutput:
    """`model.generate`, which starts from a prefix in `store` or leaves one there, if the request has one."""
    if not store.max_bytes or not (length := _prefix_length(model, inputs, options)):
        return model.generate(**inputs, **options)
    key = _key(inputs, length, options)
    if (prefix := store.get(key, Prefix)) is not None:
        text = {name: value for name, value in inputs.items() if name != "mm_encoder_outputs"}
        outputs = model.generate(**text, **options, cache=_copied(prefix.cache))
        outputs.pruning = prefix.reports
        return outputs
    outputs = model.generate(**inputs, **options)
    if _can_be_cropped(cache := outputs.get("cache")):
        cache = _copied(cache)
        cache.crop(length - (outputs.sequences.shape[1] - 1))
        size = 0
        for layer in cast(list[LeanCacheLayer], cache.layers):  # a view would keep the answer's part in memory
            layer.keys, layer.values = map(Tensor.clone, keys_and_values(layer))
            size += sum(part.nbytes for part in keys_and_values(layer))
        store.put(key, Prefix(cache, outputs.pruning), size)
    return outputs


def _prefix_length(model: PrunedHead, inputs: BatchFeature, options: Mapping[str, object]) -> int:
    """0 if no keys and values of this request would serve another."""
    ids, media = inputs["input_ids"], inputs.get("mm_encoder_outputs")
    is_plain = options["use_cache"] and options["num_beams"] == 1 and not any(name in options for name in OWN_PREFILL)
    if not is_plain or len(ids) != 1 or not media or "audio" in media or not model.model.kinds:
        return 0
    if linear_layers(model.config):  # their state cannot be cropped to the prefix
        return 0
    pruning = model.config.resolve_pruning(options["pruning"])
    if pruning.tokens is not None and pruning.tokens.needs_question:
        return 0
    if model.config.uses_mrope and not pruning.settings.prunes:  # the stock model keeps its offsets outside the cache
        return 0
    last = int(any_of(model.model.find_placeholders(ids, None).values())[0].cumsum(0).argmax())
    length = last + 1 + model.closing_tokens
    return length if length < ids.shape[1] else 0


def _key(inputs: BatchFeature, length: int, options: Json) -> Hashable:
    digest, ids = sha256(), inputs["input_ids"]
    features = [tensor for output in inputs["mm_encoder_outputs"].values() for tensor in output.per_token().values()]
    for tensor in (ids[0, :length], inputs.get("attention_mask", torch.ones_like(ids))[0, :length], *features):
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    return "prefix", digest.digest(), repr(options["pruning"])


def _can_be_cropped(cache: object) -> bool:
    return isinstance(cache, DynamicCache) and all(type(one) in (DynamicLayer, LeanCacheLayer) for one in cache.layers)


def _copied(cache: Cache) -> Cache:
    """It shares the tensors, which a dynamic layer replaces and never changes."""
    twin = copy(cache)
    twin.layers = [*map(copy, cache.layers)]
    return twin
