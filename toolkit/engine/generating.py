"""The requests that the engine's loop leaves to transformers' `generate`, such as those with beams."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, LogitsProcessor, StoppingCriteria
from transformers.generation import BaseStreamer

from leanvlm.models.common.compiling import has_changing_rope
from leanvlm.models.vision.image_output import LeanImageOutput
from leanvlm.utils.checks import InputError

from ..defaults import NEW_TOKENS
from ..runtime.hardware import to_model, without_cudnn_attention
from ..storage.files import Json
from .answer_text import LOOP_TOKENS
from .cache_size import prefill_cache_bytes
from .completions import Completion
from .request import EngineRequest
from .unread_text import GuardProcessor

GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}  # whatever the checkpoint's generation config says
NEUTRAL = GREEDY | {"no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0, "num_return_sequences": 1}
FOLLOWED = {"max_new_tokens", "eos_token_id", "pad_token_id", "repetition_penalty"}  # by the loop too
WITHOUT_EFFECT = {  # on a greedy answer, or `GREEDY` and the engine's limit replace them
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "length_penalty", "early_stopping", "bos_token_id"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config", "trust_remote_code"),
}
ASSISTED = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens")


def is_pruned_class(model: object) -> bool:
    """`eval` also runs transformers' own class."""
    return hasattr(model, "pruned_forward")


def needs_generate(request: EngineRequest) -> bool:
    """Whether its options, the checkpoint's generation config or the model ask for more than the loop does."""
    model, completion, text = request.prepared.model, request.completion, request.prepared.model.config.text_config
    stored = model.generation_config.to_diff_dict()
    options = {name: value for name, value in stored.items() if name != "max_length"} | GREEDY | request.options
    chosen = {name for name, value in options.items() if value is not None and value != NEUTRAL.get(name)}
    if not is_pruned_class(model) or completion.limit is None or chosen - FOLLOWED - WITHOUT_EFFECT:
        return True
    return (
        not (text._attn_implementation in ("sdpa", "eager") or "flash" in text._attn_implementation)
        or has_changing_rope(text)
        or model.get_decoder().window_obstacle(completion.prompt_tokens + completion.limit) is not None
    )


def can_share_generate(one: EngineRequest, other: EngineRequest) -> bool:
    return is_pruned_class(one.prepared.model) and (one.settings, one.options) == (other.settings, other.options)


def generate(requests: Sequence[EngineRequest]) -> None:
    """Answer them in one call. Each has its own end and its own sampler."""
    first, completions = requests[0], [one.completion for one in requests]
    model, inputs, limits = first.prepared.model, _collated(requests), [one.limit or 0 for one in completions]
    options: Json = GREEDY | first.options | {"return_dict_in_generate": True}
    options["max_new_tokens"] = max(limits) if all(limits) else None
    if any(one.options.ignore_eos for one in completions):
        options["eos_token_id"] = None  # each completion finds its own end
    elif first.prepared.ends:
        options["eos_token_id"] = [*first.prepared.ends]
    if options.get("num_return_sequences", 1) != 1:
        raise InputError("A request has one reply. Leave out num_return_sequences, and repeat the request.")
    for completion in completions:
        completion.restart()
    prompt_length = inputs["input_ids"].shape[1]
    if guard := first.prepared.guard:
        options["logits_processor"] = [*(options.get("logits_processor") or ()), GuardProcessor(guard, prompt_length)]
    options |= _sampling_options(requests, prompt_length, options) | _following_options(completions, options)
    if is_pruned_class(model):
        options |= {"pruning": first.settings, "output_pruning": True}
    is_static = options.get("cache_implementation") == "static" or options.get("compile_config") is not None
    with nullcontext() if is_static else without_cudnn_attention():
        try:
            outputs = model.generate(**to_model(inputs, model), **options)
        except Exception:
            for completion in (one for one in completions if not one.on_finish):
                completion.finish_reason = None  # its report is lost, and nobody has been told of its end
            raise
    rows = outputs.sequences[:, prompt_length:].tolist()
    cache_bytes = prefill_cache_bytes(outputs.get("cache"), len(rows[0]))
    for row, (request, tokens) in enumerate(zip(requests, rows, strict=True)):
        request.cache_bytes = cache_bytes
        request.report = outputs["pruning"][row] if outputs.get("pruning") else request.report
        request.completion.extend(tokens[len(request.completion.token_ids) :])
        request.completion.finish("stop")  # if one of the caller's criteria ended it


def _collated(requests: Sequence[EngineRequest]) -> BatchFeature:
    """Padded on the left. Beside the encoded media, each input has a value for every token."""
    rows = [one.prepared.inputs for one in requests]
    if len(rows) == 1:
        return rows[0]
    batch: Json = {}
    for name in {name for row in rows for name in row} - {"mm_encoder_outputs"}:
        values = [row.get(name, torch.zeros_like(row["input_ids"]))[0] for row in rows]
        filler = requests[0].prepared.pad_token_id if name == "input_ids" else 0
        batch[name] = pad_sequence([one.long() for one in values], True, filler, padding_side="left")
    media = [row.get("mm_encoder_outputs", {}) for row in rows]
    for kind in dict.fromkeys(kind for own in media for kind in own):
        joined = LeanImageOutput.concatenate([own[kind] for own in media if kind in own])
        batch.setdefault("mm_encoder_outputs", {})[kind] = joined
    return BatchFeature(batch)


def _sampling_options(requests: Sequence[EngineRequest], prompt_length: int, options: Json) -> Json:
    if not any(_reads_scores(one.completion) for one in requests):
        return {}
    if options["num_beams"] != 1 or any(options.get(name) is not None for name in ASSISTED):
        raise InputError(
            "A temperature, penalty, schema or logprobs need one token per step. Use no beams or assistants."
        )
    return {"logits_processor": [*(options.get("logits_processor") or ()), RowSampling(requests, prompt_length)]}


def _following_options(completions: Sequence[Completion], options: Json) -> Json:
    """What lets the completions see each step. That waits for the device, so it is added only where it serves."""
    has_listener = any(one.on_text or one.on_finish or _reads_scores(one) for one in completions)
    has_own_end = any(
        one.options.stop or one.options.ignore_eos or one.limit != options["max_new_tokens"] for one in completions
    )
    may_loop = (options["max_new_tokens"] or NEW_TOKENS) > LOOP_TOKENS
    if not has_listener and not ((has_own_end or may_loop) and options["num_beams"] == 1):  # beams are cut afterwards
        return {}
    return {
        "streamer": CompletionStreamer(completions, options.get("streamer")),
        "stopping_criteria": [*(options.get("stopping_criteria") or ()), CompletionsDone(completions)],
    }


def _reads_scores(completion: Completion) -> bool:
    return completion.options.changes_scores or completion.options.logprobs


class RowSampling(LogitsProcessor):
    def __init__(self, requests: Sequence[EngineRequest], prompt_length: int) -> None:
        self.rows = [(one.completion, one.prepared.new_sampler()) for one in requests]
        self.prompt_length = prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for (completion, _), own in zip(self.rows, scores, strict=True):
            completion.note_scores(own)
        rows = zip(self.rows, input_ids[:, self.prompt_length :].tolist(), scores, strict=True)
        return torch.stack([own if one.is_done else sampler(answer, own) for (one, sampler), answer, own in rows])


class CompletionStreamer(BaseStreamer):
    """Gives each row's tokens to its completion, and everything to `inner`."""

    def __init__(self, completions: Sequence[Completion], inner: BaseStreamer | None = None) -> None:
        self.completions, self.inner, self.has_prompt = completions, inner, False

    def put(self, value: Tensor) -> None:
        if self.inner is not None:
            self.inner.put(value)
        if self.has_prompt:
            for completion, tokens in zip(self.completions, value.view(len(self.completions), -1), strict=True):
                completion.extend(tokens.tolist())
        self.has_prompt = True

    def end(self) -> None:
        if self.inner is not None:
            self.inner.end()


class CompletionsDone(StoppingCriteria):
    """It keeps no state, since speculative decoding also asks it about tokens that are then rejected."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.completions = completions

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        return torch.tensor([one.is_done for one in self.completions], device=input_ids.device)
