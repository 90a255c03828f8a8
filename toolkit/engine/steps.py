"""What the engine's loop runs: the prefill of one request, and a decoding step of all."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanvlm.models.batching import pad_rows, send
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.common.short_prompt import ShortPrompt, shorten_prompt
from leanvlm.models.decoder.pruning_decoder import linear_layers
from leanvlm.models.decoder.slot_cache import SlotCache

from ..runtime.hardware import device_of, to_model
from .prefix_cache import cached_prefix, prefix_length
from .request import EngineRequest


def prefill(request: EngineRequest) -> tuple[SlotCache, Tensor]:
    """The request's own cache, and the scores (1, vocabulary) of its next token."""
    model, inputs = request.prepared.model, to_model(request.prepared.inputs, request.prepared.model)
    pruning, depth = model.config.resolve_pruning(request.settings), model.config.text_config.num_hidden_layers
    if any(pruning.chooses_between_layers(kind, depth) for kind in inputs.get("mm_encoder_outputs", ())):
        outputs = model(**inputs, pruning=pruning, use_cache=True, logits_to_keep=1, output_pruning=True)
        cache, scores, request.report = SlotCache.of_pruned(outputs.cache), outputs.logits[0], outputs.pruning[0]
    else:
        prompt = shorten_prompt(model.model, inputs, pruning)
        cache, scores, request.report = *_run_short_prompt(request, prompt), prompt.report
    request.cache_bytes = cache.nbytes
    if answer := request.completion.token_ids:  # it has lost its place in a batch, and goes on where it was
        scores = model.lm_head(_run(model, cache, input_ids=send(np.array([answer]), device_of(model)))[:, -1])
        cache.advance([len(answer)])
    return cache, scores.float()


def _run_short_prompt(request: EngineRequest, prompt: ShortPrompt) -> tuple[SlotCache, Tensor]:
    """A prefix that can be kept always runs by itself, so that a request rounds alike cold and warm."""
    model, deepstack = request.prepared.model, prompt.deepstack_features
    cache = SlotCache.empty(model.config.text_config.num_hidden_layers, linear_layers(model.config))

    def run(cache: SlotCache, tokens: slice) -> Tensor:
        states = _run(
            model,
            cache,
            inputs_embeds=prompt.embeddings[None, tokens],
            position_ids=prompt.positions[..., None, tokens],
            deepstack_features=None if deepstack is None else deepstack[None, tokens],
        )
        cache.advance([states.shape[1]])
        return states

    if length := prefix_length(model, request.settings, prompt):
        cache = cached_prefix(request.prepared.store, prompt, length, cache, run)
    scores = model.lm_head(run(cache, slice(length, None))[:, -1])
    cache.positions = np.full_like(cache.positions, int(prompt.positions.max()) + 1)
    return cache, scores


def decode(requests: Sequence[EngineRequest], drafts: Sequence[list[int]], cache: SlotCache) -> Tensor:
    """The scores after each request's last token and after each of its draft's: (tokens of all, vocabulary)."""
    model = requests[0].prepared.model
    rows = [np.array([one.completion.token_ids[-1], *draft]) for one, draft in zip(requests, drafts, strict=True)]
    lengths = [*map(len, rows)]
    states = _run(model, cache, input_ids=send(pad_rows(rows), device_of(model)), row_lengths=lengths)
    if min(lengths) < max(lengths):
        states = torch.cat([row[:length] for row, length in zip(states, lengths, strict=True)])
    return model.lm_head(states.flatten(0, -2)).float()


def by_request(scores: Tensor, drafts: Sequence[list[int]]) -> list[tuple[Tensor, list[int], list[int]]]:
    """The arguments of each request's `extend`. The host waits for the device once."""
    best, ends = scores.argmax(1).tolist(), accumulate(1 + len(draft) for draft in drafts)
    spans = [slice(end - 1 - len(draft), end) for end, draft in zip(ends, drafts, strict=True)]
    return [(scores[span], best[span], draft) for span, draft in zip(spans, drafts, strict=True)]


def _run(model: PrunedHead, cache: SlotCache, **inputs: Any) -> Tensor:
    return model.get_decoder()(cache=cache, **inputs).last_hidden_state
