"""What the engine's loop runs: the prefill of one request, and a decoding step of all."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor
from transformers import BatchFeature

from leanvlm.models.batching import send
from leanvlm.models.common.modeling_pruned import PrunedHead, has_media
from leanvlm.models.common.short_prompt import ShortPrompt, shorten_prompt
from leanvlm.models.decoder.slot_cache import SlotCache
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.models.pruning.single_row import suits

from ..runtime.hardware import device_of, to_model
from .decoders import BatchCache, RowCache
from .generating import is_pruned_class
from .prefix_cache import cached_prefix, prefix_length
from .request import EngineRequest


def prefill(request: EngineRequest) -> tuple[RowCache, Tensor]:
    """The request's own cache, and the scores (1, vocabulary) of its next token."""
    model, inputs = request.prepared.model, to_model(request.prepared.inputs, request.prepared.model)
    pruning = replace(model.config.resolve_pruning(request.settings), graphs=request.prepared.graphs)
    has_graph = request.prepared.graphs.config is not None and pruning.tokens is not None and suits(pruning)
    cache: RowCache
    if has_stages(model, request.settings, inputs) or (has_graph and has_media(inputs)):
        outputs = model(**inputs, pruning=pruning, use_cache=True, logits_to_keep=1, output_pruning=True)
        cache, scores, request.report = SlotCache.of_pruned(outputs.cache), outputs.logits[0], outputs.pruning[0]
    else:
        prompt = shorten_prompt(model.model, inputs, pruning)
        cache, scores, request.report = *_run_short_prompt(request, prompt), prompt.report
    request.cache_bytes = cache.nbytes
    if answer := request.completion.token_ids:  # it has lost its place in a batch, and goes on where it was
        embeddings = model.get_input_embeddings()(send(np.array(answer), device_of(model)))
        scores = request.prepared.decoder.prefill(cache, embeddings, None, None)
        cache.advance([len(answer)])
    return cache, scores.float()


def has_stages(model: PrunedHead, settings: PruningSettings, inputs: BatchFeature) -> bool:
    """Whether its method chooses between the language model's layers, which only the torch classes do."""
    if not is_pruned_class(model):
        return False
    pruning, depth = model.config.resolve_pruning(settings), model.config.text_config.num_hidden_layers
    return any(pruning.chooses_between_layers(kind, depth) for kind in inputs.get("mm_encoder_outputs", ()))


def _run_short_prompt(request: EngineRequest, prompt: ShortPrompt) -> tuple[RowCache, Tensor]:
    """A prefix that can be kept always runs by itself, so that a request rounds alike cold and warm."""
    decoder, cache = request.prepared.decoder, request.prepared.decoder.empty_cache()

    def run(cache: RowCache, tokens: slice) -> Tensor:
        deepstack = None if prompt.deepstack_features is None else prompt.deepstack_features[tokens]
        scores = decoder.prefill(cache, prompt.embeddings[tokens], prompt.positions[..., tokens], deepstack)
        cache.advance([len(prompt.embeddings[tokens])])
        return scores

    is_compiled = request.prepared.graphs.config is not None  # a graph starts from an empty cache
    if length := 0 if is_compiled else prefix_length(request.prepared.model, request.settings, prompt):
        cache = cached_prefix(request.prepared.store, prompt, length, cache, run)
    scores = run(cache, slice(length, None))
    cache.positions = np.full_like(cache.positions, int(prompt.positions.max()) + 1)
    return cache, scores


def decode(requests: Sequence[EngineRequest], drafts: Sequence[list[int]], cache: BatchCache) -> Tensor:
    """The scores after each request's last token and after each of its draft's: (tokens of all, vocabulary)."""
    rows = [np.array([one.completion.token_ids[-1], *draft]) for one, draft in zip(requests, drafts, strict=True)]
    return requests[0].prepared.decoder.decode(cache, rows)


def by_request(scores: Tensor, drafts: Sequence[list[int]]) -> list[tuple[Tensor, list[int], list[int]]]:
    """The arguments of each request's `extend`. The host waits for the device once. On a CPU, numpy is much faster."""
    best = (scores.numpy() if scores.is_cpu else scores).argmax(1).tolist()
    ends = accumulate(1 + len(draft) for draft in drafts)
    spans = [slice(end - 1 - len(draft), end) for end, draft in zip(ends, drafts, strict=True)]
    return [(scores[span], best[span], draft) for span, draft in zip(spans, drafts, strict=True)]
