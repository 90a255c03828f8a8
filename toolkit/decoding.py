"""One call of a model's `generate` for a batch of requests, each with its own options."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial

import torch
from transformers import BatchFeature, ProcessorMixin

from leanvlm.generation.model_facts import as_ids
from leanvlm.models.common.generation_pruned import LeanGenerateOutput
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.lru_cache import LRUCache
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.pruning.settings import PruningSettings

from .completions import Completion, CompletionsDone, CompletionStreamer
from .files import Json
from .hardware import to_model, without_cudnn_attention
from .prefix_cache import generate_from_prefix
from .replies import Reply
from .row_sampling import RowSampling
from .speculative_decoding import draft_options
from .static_decoding import prefill_cache_bytes, static_options
from .structured_output import grammar_tokenizer

GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}  # whatever the checkpoint's generation config says
ASSISTED = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens")


class Decoder:
    """`store` keeps the keys and values of earlier prompts."""

    def __init__(self, model: PrunedHead, processor: ProcessorMixin, store: LRUCache) -> None:
        self.model, self.processor, self.store = model, processor, store
        size = model.config.text_config.vocab_size
        self.grammar_tokenizer = cache(partial(grammar_tokenizer, processor.tokenizer, size))

    def replies(
        self, inputs: BatchFeature, completions: Sequence[Completion], settings: PruningSettings, options: Json
    ) -> list[Reply]:
        """`options` go to `generate`. Its `max_new_tokens` is for the requests that have none."""
        options = GREEDY | options | {"return_dict_in_generate": True}
        if options.get("num_return_sequences", 1) != 1:
            raise ValueError("A request has one reply. Leave out num_return_sequences, and repeat the request.")
        ends = as_ids(options.get("eos_token_id", self.model.generation_config.eos_token_id))
        decode, ids = partial(self._text, ends), inputs["input_ids"]
        lengths = inputs.get("attention_mask", torch.ones_like(ids)).sum(1).tolist()
        for completion, length in zip(completions, lengths, strict=True):
            completion.start(decode, ends, completion.options.max_new_tokens or options["max_new_tokens"], length)
        limits = [one.limit or 0 for one in completions]
        options["max_new_tokens"] = max(limits) if all(limits) else None
        if any(one.options.changes_scores for one in completions):
            options |= self._sampling_options(completions, ids.shape[1], ends, options)
        outputs = self._generate(to_model(inputs, self.model), completions, settings, options)
        rows = outputs.sequences[:, ids.shape[1] :].tolist()
        for completion, row in zip(completions, rows, strict=True):
            completion.extend(row[len(completion.token_ids) :])
            completion.finish("stop")  # if one of the caller's criteria ended it
        unpruned = RowReport(torch.zeros(0, dtype=torch.long), (), self.model.config.text_config.num_hidden_layers)
        size = prefill_cache_bytes(outputs.get("cache"), len(rows[0]))
        reports = outputs.get("pruning") or [unpruned] * len(rows)
        return [Reply.of(one, report, size) for one, report in zip(completions, reports, strict=True)]

    def _generate(
        self, inputs: BatchFeature, completions: Sequence[Completion], settings: PruningSettings, options: Json
    ) -> LeanGenerateOutput:
        following = _following_options(completions, options)
        if not hasattr(self.model, "pruned_forward"):  # `eval` also runs transformers' own class
            with without_cudnn_attention():
                return self.model.generate(**inputs, **options | following)
        draft = completions[0].options.draft
        drafting = draft_options(self.model, self.processor.tokenizer, inputs, settings, draft, options)
        options = options | (drafting or static_options(self.model, options)) | following
        options |= {"pruning": settings, "output_pruning": True}
        with nullcontext() if options.get("cache_implementation") == "static" else without_cudnn_attention():
            return generate_from_prefix(self.model, inputs, options, self.store)

    def _sampling_options(
        self, completions: Sequence[Completion], prompt_length: int, ends: tuple[int, ...], options: Json
    ) -> Json:
        if options["num_beams"] != 1 or any(options.get(name) is not None for name in ASSISTED):
            raise ValueError(
                "A temperature, penalty or schema needs one token per step. Leave out beams and assistants."
            )
        if not ends and any(one.options.schema is not None for one in completions):
            raise ValueError("This model names no end token, which a schema needs. Give one as eos_token_id.")
        sampling = RowSampling(completions, prompt_length, partial(self.grammar_tokenizer, ends))
        return {"logits_processor": [*(options.get("logits_processor") or ()), sampling]}

    def _text(self, ends: Sequence[int], ids: Sequence[int]) -> str:
        """Other special tokens are markup, such as the tags between a table's cells."""
        tokenizer = self.processor.tokenizer
        dropped = {*ends, tokenizer.eos_token_id, tokenizer.pad_token_id, self.model.generation_config.pad_token_id}
        return self.processor.decode([token for token in ids if token not in dropped], skip_special_tokens=False)


def _following_options(completions: Sequence[Completion], options: Json) -> Json:
    """What lets the completions see each step. That waits for the device, so it is added only where it serves."""
    has_listener = any(one.on_text or one.on_finish for one in completions)
    has_own_end = any(one.options.stop or one.limit != options["max_new_tokens"] for one in completions)
    if not has_listener and not (has_own_end and options["num_beams"] == 1):  # beams are cut afterwards
        return {}
    return {
        "streamer": CompletionStreamer(completions, options.get("streamer")),
        "stopping_criteria": [*(options.get("stopping_criteria") or ()), CompletionsDone(completions)],
    }
