"""The engine: one loaded model that answers conversations."""

import os
from collections.abc import Generator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from transformers import BatchFeature, ProcessorMixin

from leanvlm.conversions.hub_source import HUB_OPTIONS, Source, with_options
from leanvlm.conversions.int8 import with_int8
from leanvlm.conversions.loading import load_config, load_processor, own_or_auto
from leanvlm.generation.model_facts import as_ids
from leanvlm.models.common.generation_pruned import LeanGenerateOutput
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.pruning.methods import Pruning
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.vision.feature_cache import CACHE_BYTES, FeatureCache, Store
from leanvlm.processors.chat_inputs import Dialogue
from leanvlm.processors.checks import require_count
from leanvlm.processors.conversations import Message
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits
from leanvlm.processors.media.video_reading import FRAMES

from .defaults import BATCH_SIZE, NEW_TOKENS
from .files import Json
from .hardware import to_model
from .input_cache import cached_inputs
from .loader import Loader
from .prefix_cache import generate_from_prefix
from .preprocessing import Preprocessor
from .speculative_decoding import draft_options
from .static_decoding import prefill_cache_bytes, static_options
from .streaming import stream_text

GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}  # whatever the checkpoint's generation config says


class _ReplyTuple(NamedTuple):
    text: str
    new_tokens: int
    report: RowReport


class Reply(_ReplyTuple):
    """It unpacks to its first three fields."""

    finish_reason: Literal["stop", "length"] = "stop"
    token_ids: Sequence[int] = ()
    cache_bytes: int = 0  # of one row of the KV cache after prefill

    def to_dict(self) -> dict[str, object]:
        report, audio = self.report, self.report.audio
        return {
            "answer": self.text,
            "visual_tokens": len(report.visual),
            "tokens_kept": report.tokens_per_layer[-1],
            "keep": report.keep,
            "tower_keep": report.tower_keep,
            "new_tokens": self.new_tokens,
            **({} if audio is None else {"audio_tokens": len(audio.visual), "audio_keep": audio.keep}),
        }


class Engine(Preprocessor):
    """Loads a model with its processor, and answers conversations. docs/engine.md has examples.

    Args:
        model: A Hub id or a folder, stock or converted; or a model from `leanvlm.load`.
        pruning: Settings or a dict of their fields. By default a converted or loaded model's own, else `auto`.
        processor: By default the checkpoint's.
        frames: How many to take of each video.
        quantize: "int8" runs the matrix products in int8, which is faster on a CPU.
        cache_bytes: How much to keep of earlier images' features, keys and values. 0 turns that off.
        lazy: Read the weights only when they are first needed.
        loader: In place of `kwargs`, for several models that are loaded alike.
        **kwargs: `device` and `dtype`, by default the fastest sound ones. All others go to `from_pretrained`.
    """

    def __init__(
        self,
        model: Source | PrunedHead,
        pruning: Pruning | None = None,
        *,
        processor: ProcessorMixin | None = None,
        max_new_tokens: int = NEW_TOKENS,
        limits: Limits = DEFAULT_LIMITS,
        frames: int = FRAMES,
        allow_urls: bool = False,
        quantize: str | None = None,
        cache_bytes: int = CACHE_BYTES,
        lazy: bool = False,
        loader: Loader | None = None,
        **kwargs: Any,
    ) -> None:
        require_count("cache_bytes", cache_bytes, least=0)
        self.max_new_tokens, self.limits, self.frames, self.allow_urls = max_new_tokens, limits, frames, allow_urls
        name = model if isinstance(model, str | os.PathLike) else model.name_or_path or ""
        self.source = with_options(name, **{key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs})
        self.loader, self.feature_cache = loader or Loader(quantize=quantize, **kwargs), FeatureCache(cache_bytes)
        if isinstance(model, str | os.PathLike):
            self.config = load_config(self.source, pruning)
            self.dtype = self.loader.dtype_for(self.config)
            pruning = own_or_auto(self.config) if pruning is None else pruning
        elif kwargs:
            raise ValueError(f"The model is loaded already, so {min(kwargs)} cannot apply. Give it to leanvlm.load.")
        elif not hasattr(model.config, "resolve_pruning") or not model.can_generate():
            raise ValueError(f"A {type(model).__name__} is not a pruned model that generates. Use leanvlm.load.")
        else:
            self.model = with_int8(model) if self.loader.quantize else model
            self.config, self.dtype = model.config, model.dtype
        self.pruning = self.config.pruning_settings(pruning)
        self.processor = processor or load_processor(self.source)
        if not lazy:
            self.load()

    @cached_property
    def model(self) -> PrunedHead:
        return self.loader.load(self.source, self.dtype, self.pruning)

    def load(self) -> PrunedHead:
        """Read the weights, if that is still to do."""
        return self.model

    def answer(self, messages: Sequence[Message], **options: Any) -> Reply:
        """The reply to a conversation. `options` are those of `generate`."""
        return self.answer_batch([messages], **options)[0]

    def answer_batch(
        self, conversations: Sequence[Sequence[Message]], batch_size: int = BATCH_SIZE, **options: Any
    ) -> list[Reply]:
        """A reply to each conversation, the same as it gets alone."""
        require_count("batch_size", batch_size)
        replies = []
        for start in range(0, len(conversations), batch_size):
            dialogues = [*map(self.dialogue, conversations[start : start + batch_size])]
            replies += self.generate(self.encoded_inputs(dialogues, options.get("pruning")), **options)
        return replies

    def stream(self, messages: Sequence[Message], **options: Any) -> Generator[str, None, Reply]:
        """Yield `answer`'s text in pieces, and return its `Reply`. Closing the generator stops the model."""
        inputs = self.encoded_inputs([self.dialogue(messages)], options.get("pruning"))
        return stream_text(self.processor.tokenizer, partial(self.generate, inputs, **options))

    def encoded_inputs(self, dialogues: Sequence[Dialogue], pruning: Pruning | None = None) -> BatchFeature:
        """`inputs`, then `encode`. A further question on the same images needs neither."""

        def make() -> BatchFeature:
            return self.encode(self.inputs(dialogues), pruning)

        if len(dialogues) > 1:
            return make()
        self.limits.check_characters("".join(dialogues[0].turns), self.context)
        encoder = self.config.resolve_pruning(self.pruning if pruning is None else pruning).encoder
        inputs = cached_inputs(self.processor, dialogues[0], encoder, make, self.feature_cache)
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, "The prompt")
        return inputs

    def encode(self, inputs: BatchFeature, pruning: Pruning | None = None, store: Store | None = None) -> BatchFeature:
        """The processor's output with encoder outputs in place of its media, through the feature cache."""
        resolved, backbone = self.config.resolve_pruning(self.pruning if pruning is None else pruning), self.model.model
        rest, media = backbone.separate_media(inputs)
        cached = partial(self.feature_cache.encode, backbone, store=store)
        encoded = {kind: cached(own, resolved.encoder_for(kind)) for kind, own in media.items()}
        return BatchFeature(rest | ({"mm_encoder_outputs": encoded} if encoded else {}))

    def generate(
        self, inputs: Mapping[str, Any], pruning: Pruning | None = None, draft: str | None = None, **options: Any
    ) -> list[Reply]:
        """A reply for each row of `inputs`. `options` go to the model's `generate`; by default it is greedy.

        `draft` is text that the answer probably repeats. The model verifies each token, so it only saves time.
        """
        options = GREEDY | {"max_new_tokens": self.max_new_tokens} | options
        if options.get("num_return_sequences", 1) != 1:
            raise ValueError("A request has one reply. Leave out num_return_sequences, and repeat the request.")
        if draft is not None and not isinstance(draft, str):
            raise ValueError(f"draft is the text that the answer probably repeats; got {draft!r:.80}.")
        batch = to_model(inputs if isinstance(inputs, BatchFeature) else BatchFeature(dict(inputs)), self.model)
        options["return_dict_in_generate"] = True
        if hasattr(self.model, "pruned_forward"):
            settings = self.config.pruning_settings(self.pruning if pruning is None else pruning)
            drafting = draft_options(self.model, self.processor.tokenizer, batch, settings, draft, options)
            options |= drafting or static_options(self.model, options)
            options |= {"pruning": settings, "output_pruning": True}
            outputs = generate_from_prefix(self.model, batch, options, self.feature_cache)
        else:  # `eval` also runs transformers' own class
            outputs = self.model.generate(**batch, **options)
        return self._replies(outputs, inputs["input_ids"].shape[1], options)

    def _replies(self, outputs: LeanGenerateOutput, prompt_length: int, options: Json) -> list[Reply]:
        rows = outputs.sequences[:, prompt_length:].tolist()
        ends = as_ids(options.get("eos_token_id", self.model.generation_config.eos_token_id))
        unpruned = RowReport(torch.zeros(0, dtype=torch.long), (), self.config.text_config.num_hidden_layers)
        size = prefill_cache_bytes(outputs.get("cache"), len(rows[0]))
        replies = []
        for row, report in zip(rows, outputs.get("pruning") or [unpruned] * len(rows), strict=True):
            ids = row[: next((index + 1 for index, token in enumerate(row) if token in ends), len(row))]
            reply = Reply(self.processor.decode(ids, skip_special_tokens=True).strip(), len(ids), report)
            is_cut = len(ids) == options["max_new_tokens"] and ids[-1] not in ends
            reply.finish_reason, reply.token_ids, reply.cache_bytes = "length" if is_cut else "stop", ids, size
            replies.append(reply)
        return replies
