"""The engine: one loaded model that answers conversations."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import BatchFeature, CompileConfig, ProcessorMixin

from leanvlm.conversions.adapters import base_and_adapter
from leanvlm.conversions.hub_source import HUB_OPTIONS, Source, with_options
from leanvlm.conversions.loading import load_config, load_processor
from leanvlm.generation.model_facts import as_ids, end_ids
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.graphs import UNCOMPILED, Graphs
from leanvlm.models.kernels.int8 import with_int8
from leanvlm.models.pruning.methods import Pruning
from leanvlm.models.pruning.report import RowReport
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.models.vision.feature_cache import CACHE_BYTES, FeatureCache, ScopedCache, Store
from leanvlm.models.vision.tower_settings import TowerSettings
from leanvlm.processors.chat_message import Dialogue
from leanvlm.processors.conversations import MessageDict
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits
from leanvlm.processors.media.video_reading import FRAMES
from leanvlm.utils.checks import InputError, require_count, require_known

from ..defaults import BATCH_SIZE, NEW_TOKENS
from ..runtime.hardware import device_of
from ..runtime.loader import Loader
from .answer_text import TextStream
from .completions import Completion
from .drafts import draft_ids
from .generating import is_pruned_class
from .input_cache import cached_inputs
from .kernel_choice import KernelChoice
from .locking import in_turn
from .messages import parse_messages
from .options import OPTION_FIELDS, UNSUPPORTED, RequestOptions, split_options
from .preprocessing import Preprocessor
from .reading import Reading
from .replies import Reply
from .request import EngineRequest, Prepared
from .sampling import Sampler
from .scheduler import READ_AHEAD, Scheduler
from .streaming import stream_text
from .structured_output import grammar_tokenizer
from .thoughts import Thought
from .tool_replies import RequiredCallReader, TemplateReader, TextReader
from .unread_text import TextGuard

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Request = Sequence[MessageDict] | Mapping[str, object]  # a conversation, or {"messages": ..., "max_new_tokens": ...}
Prompt = Dialogue | BatchFeature  # a checked conversation, or one row that the processor has made of it


class Engine(Preprocessor, KernelChoice):
    """Loads a model with its processor, and answers conversations. Threads may share it. docs/python.md has examples.

    Args:
        model: A Hub id or a folder, stock or converted; or a model from `leanvlm.load`.
        pruning: Settings or a dict of their fields. By default a converted or loaded model's own, else `auto`.
        processor: By default the checkpoint's.
        max_new_tokens: For a request that has no limit. By default what the context allows, up to 4,096.
        frames: How many to take of each video.
        max_pixels: Scale each image down to at most so many pixels.
        adapter: A LoRA's folder or Hub id. `model` may also be an adapter's folder, which names its base.
        quantize: "int8" runs the matrix products in int8 on a CPU, and "none" does not. See `quantize_for`.
        compile: True or a `CompileConfig` runs prefills and steps as graphs, on any device. By default an accelerator
            does so for requests that ask for at least 512 new tokens.
        cache_bytes: How much to keep of earlier images' features, keys and values. 0 turns that off.
        lazy: Read the weights only when they are first needed.
        loader: In place of `kwargs`, for several models that are loaded alike.
        **kwargs: `device` and `dtype`, by default as the commands choose them. All others go to `from_pretrained`.
    """

    config: PrunedConfigMixin

    def __init__(
        self,
        model: Source | PrunedHead,
        pruning: Pruning | None = None,
        *,
        processor: ProcessorMixin | None = None,
        max_new_tokens: int | None = None,
        limits: Limits = DEFAULT_LIMITS,
        frames: int = FRAMES,
        allow_urls: bool = False,
        max_pixels: int | None = None,
        adapter: str | os.PathLike[str] | None = None,
        quantize: str | None = None,
        compile: bool | CompileConfig | None = None,
        cache_bytes: int = CACHE_BYTES,
        lazy: bool = False,
        loader: Loader | None = None,
        **kwargs: Any,
    ) -> None:
        require_count("cache_bytes", cache_bytes, least=0)
        self.max_new_tokens, self.limits, self.frames, self.allow_urls = max_new_tokens, limits, frames, allow_urls
        self.max_pixels = RequestOptions(max_pixels=max_pixels).max_pixels
        if isinstance(model, str | os.PathLike) and loader is None:
            model, adapter = base_and_adapter(model, adapter)
        kwargs |= {"adapter": adapter} if adapter else {}
        name = model if isinstance(model, str | os.PathLike) else model.name_or_path or ""
        self.source = with_options(name, **{key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs})
        super().__init__(loader or Loader(quantize=quantize, **kwargs), compile)
        self.feature_cache = FeatureCache(cache_bytes)
        if isinstance(model, str | os.PathLike):
            self.config = load_config(self.source, pruning)
            self.dtype, self.device = self.loader.dtype_for(self.config), self.loader.device
        elif kwargs:
            raise InputError(f"The model is loaded already, so {min(kwargs)} cannot apply. Give it to leanvlm.load.")
        elif not hasattr(model.config, "resolve_pruning") or not model.can_generate():
            raise InputError(f"A {type(model).__name__} is not a pruned model that generates. Use leanvlm.load.")
        else:
            self.model = with_int8(model) if self.loader.quantize else model
            self.config, self.dtype = cast(PrunedConfigMixin, model.config), model.dtype
            self.device = device_of(model)
        if isinstance(model, str | os.PathLike) or loader is not None:  # the caller's own model runs as it is
            self._may_use_runtime = self.loader.may_use_runtime(self.config)
            self._may_quantize = self.loader.may_quantize(self.config)
        self.pruning = self._with_fast_encoder(self.config.pruning_settings(pruning))
        self.processor = processor or load_processor(self.source)
        self.scheduler = Scheduler(self._free_memory)
        self._readers = None if self.device.type == "cpu" else ThreadPoolExecutor(READ_AHEAD, "leanvlm-reader")
        if not lazy:
            self.load()

    def _free_memory(self) -> None:
        self.feature_cache.clear()
        if self._graph_decoder:
            self._graph_decoder.free_memory()

    def answer(self, messages: Request, **options: Any) -> Reply:
        """The reply to a conversation. `options` are those of `generate`."""
        return self.answer_batch([messages], **options)[0]

    def answer_batch(
        self, conversations: Sequence[Request], batch_size: int = BATCH_SIZE, **options: Any
    ) -> list[Reply]:
        """A reply to each conversation, the same as it gets alone. One given as a dict may have options of its own."""
        require_count("batch_size", batch_size)
        shared, options = split_options(options)
        requests = [self._parsed(one, shared) for one in conversations]
        dialogues, completions = [one for one, _ in requests], [Completion(own) for _, own in requests]
        return self.complete(dialogues, completions, batch_size, **options)

    def stream(self, messages: Request, **options: Any) -> Generator[str, None, Reply]:
        """Yield `answer`'s text in pieces, and return its `Reply`. Closing the generator stops the model."""
        shared, options = split_options(options)
        dialogue, own = self._parsed(messages, shared)
        dialogue = self.read_media(dialogue)
        return stream_text(own, lambda completion: self.complete([dialogue], [completion], **options)[0])

    def _parsed(self, request: Request, shared: RequestOptions) -> tuple[Dialogue, RequestOptions]:
        fields = request if isinstance(request, Mapping) and "messages" in request else {"messages": request}
        options = RequestOptions.read(fields, shared)
        for name in fields.keys() - UNSUPPORTED.keys():
            require_known(name, ("messages", *OPTION_FIELDS), "field of a request")
        self.settings_of(options)
        return self.checked(parse_messages(cast(Sequence[MessageDict], fields["messages"])), options), options

    def settings_of(self, options: RequestOptions) -> PruningSettings:
        """`settings_for` a request's pruning, at the resolution that it asks for."""
        settings = self.settings_for(options.pruning)
        if options.low_resolution and self.config.tiled:  # its processor would enlarge the image again
            return self.settings_for(replace(settings, tower=replace(settings.tower or TowerSettings(), tiles=1)))
        return self.settings_for(settings.at_full_resolution()) if options.full_resolution else settings

    def settings_for(self, pruning: Pruning | None) -> PruningSettings:
        """A request's pruning, checked against the model. No weights are needed."""
        return self._with_fast_encoder(self.config.pruning_settings(self.pruning if pruning is None else pruning))

    def complete(
        self,
        dialogues: Sequence[Prompt],
        completions: Sequence[Completion],
        batch_size: int | None = None,
        **options: Any,
    ) -> list[Reply]:
        """A reply to each dialogue, by its completion's options. The first fault ends all of them, and is raised."""
        size, requests = batch_size or max(BATCH_SIZE, len(dialogues)), list[EngineRequest]()

        def have_left() -> bool:
            return all(one.is_over for one in requests)

        try:
            for dialogue, completion in zip(dialogues, completions, strict=True):
                requests.append(self.add_request(dialogue, completion, size, **options))
            while not have_left():
                self.scheduler.step(have_left)
                if any(one.fault for one in requests):
                    _cancel(requests)
        finally:
            _cancel(requests)
        if fault := next(filter(None, (one.fault for one in requests)), None):
            raise fault
        return [request.reply for request in requests]

    def add_request(
        self, prompt: Prompt, completion: Completion, batch_size: int = BATCH_SIZE, **options: Any
    ) -> EngineRequest:
        """Queue a request, from any thread. Its media are read when its turn comes. `options` go to `generate`."""
        if not isinstance(prompt, BatchFeature):
            completion.options = completion.options.for_dialogue(prompt)
            prompt = self.with_max_pixels(prompt, completion.options)
        settings = self.settings_of(completion.options)
        limit = {"max_new_tokens": self.max_new_tokens} if self.max_new_tokens else {}
        reading: Reading[Prompt] = Reading(partial(self._read, prompt), self._readers)
        request = EngineRequest(
            completion=completion,
            settings=settings,
            options=limit | options | completion.options.overrides,
            batch_size=batch_size,
            report=RowReport(torch.zeros(0, dtype=torch.long), (), self.config.text_config.num_hidden_layers),
            prepare=partial(self._prepare, reading),
            read_ahead=reading.start,
        )
        self.scheduler.add(request)
        request.others = [self.add_request(prompt, other, batch_size, **options) for other in completion.others]
        return request

    def step(self) -> bool:
        """Start at most one queued request, and give each running one its next token. False once all are done."""
        self.scheduler.step()
        return self.scheduler.has_work

    def _read(self, prompt: Prompt) -> Prompt:
        return prompt if isinstance(prompt, BatchFeature) else self.read_media(prompt)

    @in_turn
    def _prepare(self, reading: Reading[Prompt], request: EngineRequest) -> Prepared:
        self._forget_stamp()
        completion, tokenizer = request.completion, self.processor.tokenizer
        compiled = cache(partial(self._decoder_with_graphs, request))  # it needs the weights

        def graphs() -> Graphs:
            return own.graphs if (own := compiled()) else UNCOMPILED

        inputs, store = self._encoded_inputs(reading.result(), request.settings, completion.options, graphs)
        model, decoder = self.model, compiled() or self._decoder_for(request.settings, inputs)
        stored = request.options.get("generation_config") or self.model.generation_config
        ends = end_ids(stored.eos_token_id, tokenizer)
        ends = as_ids(request.options["eos_token_id"]) if "eos_token_id" in request.options else ends
        if not ends and completion.options.answer_schema is not None:
            raise InputError("This model names no end token, which a schema needs. Give one as eos_token_id.")
        length = inputs["input_ids"].shape[1]
        limit = completion.options.max_new_tokens or request.options.get("max_new_tokens", NEW_TOKENS)
        # An operator who allows prompts beyond the context allows their answers too.
        is_bounded = limit and self.limits.most_tokens(self.context) < self.context
        dropped = {*ends, tokenizer.eos_token_id, tokenizer.pad_token_id, self.model.generation_config.pad_token_id}
        if completion.options.skip_special_tokens:
            dropped |= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        completion.start(
            TextStream(tokenizer.backend_tokenizer, dropped),
            () if completion.options.ignore_eos else ends,
            limit,
            length,
            max(1, self.context - length) if is_bounded else None,
            Thought.after(self.processor, inputs["input_ids"][0].tolist()),
            self._reader_for(completion.options),
        )
        return Prepared(
            model=model,
            decoder=decoder,
            graphs=graphs(),
            inputs=inputs,
            ends=ends,
            pad_token_id=tokenizer.pad_token_id or 0,
            new_sampler=partial(Sampler, completion, partial(self._grammar_tokenizer, ends), ends),
            draft_ids=draft_ids(model, decoder, tokenizer, request.settings, completion.options.draft, limit or 0),
            guard=None if self.is_stock(request.settings) else TextGuard.of(tokenizer),
            store=store,
        )

    def _reader_for(self, options: RequestOptions) -> Callable[[], TextReader]:
        if options.required_tools:
            return RequiredCallReader
        if options.tools and options.tool_choice != "none" and (template := self.response_template):
            return partial(TemplateReader, self.processor.tokenizer, template, options.tools)
        return TextReader

    @cached_property
    def _grammar_tokenizer(self) -> Callable[[tuple[int, ...]], "LLTokenizer"]:
        return cache(partial(grammar_tokenizer, self.processor.tokenizer, self.config.text_config.vocab_size))

    def _encoded_inputs(
        self, prompt: Prompt, settings: PruningSettings, options: RequestOptions, graphs: Callable[[], Graphs]
    ) -> tuple[BatchFeature, FeatureCache]:
        """Also gives the caller's part of the cache. A further question on the same images needs no encoder."""
        if isinstance(prompt, BatchFeature):
            store = self._cache_for(options.cache_salt, settings)
            return self._encode(prompt, settings, store, graphs()), store
        dialogue, template = self.as_written(prompt, options)
        process = cache(partial(self.inputs, [dialogue], settings, self.device, template))
        if "model" not in vars(self):
            process()  # too long a prompt is refused before the weights are read
            self.load()
        store, encoder = self._cache_for(options.cache_salt, settings), self.config.resolve_pruning(settings).encoder
        inputs = cached_inputs(
            self.processor,
            dialogue,
            template,
            encoder,
            lambda: self._encode(process(), settings, store, graphs()),
            store,
        )
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, "The prompt")
        return inputs, store

    def _cache_for(self, cache_salt: str | None, settings: PruningSettings) -> FeatureCache:
        """What these weights made for this caller."""
        if not self.feature_cache.max_bytes:
            return self.feature_cache
        return ScopedCache(self.feature_cache, (cache_salt, self.quantize_for(settings), self._stamp))

    @in_turn
    def encode(self, inputs: BatchFeature, settings: PruningSettings, store: Store | None = None) -> BatchFeature:
        """The processor's output with encoder outputs in place of its media, through the feature cache."""
        self._forget_stamp()
        return self._encode(inputs, settings, self._cache_for(None, settings), UNCOMPILED, store)

    def _encode(
        self,
        inputs: BatchFeature,
        settings: PruningSettings,
        cache: FeatureCache,
        graphs: Graphs,
        store: Store | None = None,
    ) -> BatchFeature:
        if not is_pruned_class(self.model):
            return inputs
        resolved, backbone = self.config.resolve_pruning(settings), self._runtime_for(settings).model.model
        rest, media = backbone.separate_media(inputs)
        if settings.prunes or graphs.config is not None:
            media = {kind: replace(own, graphs=graphs) for kind, own in media.items()}
        encoded = {kind: cache.encode(backbone, own, resolved.encoder_for(kind), store) for kind, own in media.items()}
        return BatchFeature(rest | ({"mm_encoder_outputs": encoded} if encoded else {}))


def _cancel(requests: Sequence[EngineRequest]) -> None:
    for request in requests:
        for completion in (request.completion, *request.completion.others):
            completion.is_cancelled |= not completion.is_done
