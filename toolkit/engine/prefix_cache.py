"""Reusing the keys and values of a prompt's start, up to its last medium, for a further question."""

from collections.abc import Callable
from hashlib import sha256

import torch

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.common.short_prompt import ShortPrompt
from leanvlm.models.decoder.pruning_decoder import linear_layers
from leanvlm.models.lru_cache import LRUCache
from leanvlm.models.pruning.settings import PruningSettings

from .decoders import RowCache, has_own_kernels


def prefix_length(model: PrunedHead, settings: PruningSettings, prompt: ShortPrompt) -> int:
    """0 if no keys and values of this request are to serve another."""
    if linear_layers(model.config):  # their state changes in place
        return 0
    # In half precision, two passes round unlike the stock model's one. And an accelerator waits for each pass.
    if model.dtype != torch.float32 and not (model.device.type == "cpu" and has_own_kernels(model, settings)):
        return 0
    return prompt.media_end if prompt.media_end < len(prompt.embeddings) else 0


def cached_prefix(
    store: LRUCache, prompt: ShortPrompt, length: int, empty: RowCache, run: Callable[[RowCache, slice], object]
) -> RowCache:
    """A cache of the first `length` tokens. They are known by all that enters the language model."""
    digest, deepstack = sha256(), prompt.deepstack_features
    for tensor in (prompt.embeddings, prompt.positions.movedim(-1, 0), *([] if deepstack is None else [deepstack])):
        digest.update(tensor[:length].cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    if (prefix := store.get(key := ("prefix", digest.digest()), type(empty))) is None:
        run(empty, slice(length))
        prefix = store.put(key, empty, empty.nbytes)
    return prefix.shared() if prefix.nbytes <= store.max_bytes else prefix  # else nothing keeps it
