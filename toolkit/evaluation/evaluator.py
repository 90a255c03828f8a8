"""Putting questions to one model under several settings. Replies share work; timings share none."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path
from time import perf_counter
from typing import NotRequired, Self, TypedDict

from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from leanvlm.conversions.hub_source import Source
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.kernels.runtime import has_runtime
from leanvlm.models.pruning.settings import NoPruning, PruningSettings
from leanvlm.models.vision.image_output import PER_TOKEN, LeanImageOutput
from leanvlm.processors.chat_message import Dialogue, Medium, Message
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits
from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import as_hashed

from ..defaults import CACHE_BYTES
from ..engine.completions import Completion
from ..engine.engine import Engine, Prompt
from ..engine.options import RequestOptions
from ..engine.replies import Reply
from ..engine.thoughts import may_think
from ..runtime.checkpoints import identity, revision
from ..runtime.hardware import cause_of, describe, device_of, dtype_name, is_out_of_memory
from ..runtime.loader import Loader
from ..runtime.processes import ALONE, ProcessGroup
from ..runtime.reporting import Reporter
from ..storage.files import Json
from ..storage.work_folder import Result, WorkFolder
from .attention_probe import last_token_attention
from .metrics import METRICS, SHORT_TOKENS
from .questions import Question, by_image
from .timing import Candidate, stock_twin, wait_for

THOUGHT_TOKENS = 2048  # that a thinking model gets beside those for its answer
Progress = Callable[[Sequence[Question], str], Iterable[Question]]  # wraps a sequence, under a title


class StoredReply(TypedDict):
    text: str
    cache_bytes: int
    keep: float
    tower_keep: float
    is_cut: NotRequired[bool]


class Evaluator:
    """All `processes` make the same calls. They share the replies, and the leader does the timing.

    Without `new_tokens`, a reply may be as long as its question's metric says.
    """

    def __init__(
        self,
        source: Source,
        model: PrunedHead,
        processor: ProcessorMixin,
        work: WorkFolder,
        new_tokens: int | None,
        progress: Progress,
        processes: ProcessGroup = ALONE,
        limits: Limits = DEFAULT_LIMITS,
        loader: Loader | None = None,
    ) -> None:
        self.model, self.processor, self.work, self.progress = model, processor, work, progress
        self.processes, self.stock = processes, Candidate("stock", stock_twin(model))
        self._new_engine = partial(Engine, processor=processor, limits=limits)
        self._engines: dict[tuple[PrunedHead, str | None, int], Engine] = {}
        self.loader = loader
        self.engine = self.engine_of(Candidate("", model, NoPruning()))
        self.greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": new_tokens}
        self.setup: dict[str, object] = {
            "model": str(source),
            "revision": revision(source),
            "device": device_of(model).type,
            "dtype": dtype_name(model.dtype),
            "versions": {name: version(name) for name in ("leanvlm", "torch", "transformers")},
        }

    @classmethod
    def for_questions(
        cls, engine: Engine, questions: Sequence[Question], folder: Path, new_tokens: int | None, reporter: Reporter
    ) -> Self:
        """The questions are checked before a lazy engine loads its model."""
        processes = engine.loader.processes
        for question in questions:
            with _naming(question):
                engine.check_question(question.prompt)
        if processes.size > 1:
            processes.require_alike({"model": identity(engine.source), "dtype": dtype_name(engine.dtype)})
        work = WorkFolder(folder)
        if processes.leads:
            reporter.say(
                f"{len(questions)} questions about {len(by_image(questions))} images; work is kept in {folder}"
            )

        def progress(items: Sequence[Question], title: str) -> Iterable[Question]:
            return reporter.progress_bar(title, "question", iterable=items, disable=not (items and processes.leads))

        own = cls(
            engine.source,
            engine.model,
            engine.processor,
            work,
            new_tokens,
            progress,
            processes,
            engine.limits,
            engine.loader,
        )
        own.setup |= {name: value for name, value in engine.loader.speed_options.items() if value is not None}
        own.setup |= {"adapter": digest} if (digest := engine.loader.adapter_digest) else {}
        return own

    def candidate(self, name: str, settings: PruningSettings, quantize: str | None = None) -> Candidate:
        """Without `quantize`, as the commands would run these settings."""
        candidate = Candidate(name, self.model, self.model.config.pruning_settings(settings), quantize=quantize)
        is_int8 = self.engine_of(candidate).quantize_for(self.model.config.pruning_settings(settings))
        return candidate if is_int8 else candidate._replace(quantize="none")

    def engine_of(self, candidate: Candidate, cache_bytes: int = CACHE_BYTES) -> Engine:
        if (key := (candidate.model, candidate.quantize, cache_bytes)) not in self._engines:
            loader = self.loader
            if loader and candidate.quantize:
                loader = loader.with_quantize(candidate.quantize)
            self._engines[key] = self._new_engine(
                candidate.model, quantize=candidate.quantize, loader=loader, cache_bytes=cache_bytes, lazy=True
            )
        return self._engines[key]

    def setup_of(self, candidate: Candidate) -> Json:
        """By default, a method's stages stay in the model's dtype."""
        if candidate.quantize == "none":
            has_graph = candidate.settings and self.engine_of(candidate).allows_exact_steps(candidate.settings)
            return self.setup | ({"openvino": True} if has_graph else {})
        has_plain_stages = candidate.quantize is None and candidate.settings and candidate.settings.drops_tokens
        return self.setup | {"quantize": "encoder" if has_plain_stages else "int8", "openvino": has_runtime()}

    def summary(self, questions: Sequence[Question]) -> Json:
        """How a report on them starts."""
        without_answers = sum(not question.answers for question in questions)
        return {**self.setup, "hardware": describe(device_of(self.model)), "without_answers": without_answers}

    def decoding(self, question: Question) -> Json:
        """How it is answered, as its stored reply is named."""
        usual = METRICS[question.metric].new_tokens + THOUGHT_TOKENS * may_think(self.processor)
        return self.greedy | {"max_new_tokens": self.greedy["max_new_tokens"] or usual}

    def replies(self, candidates: Sequence[Candidate], questions: Sequence[Question]) -> dict[str, list[StoredReply]]:
        """Each candidate's replies. An image is encoded once for all settings that encode alike."""
        results = self.map(questions, partial(self.replies_to, candidates=candidates), "answering")
        found = dict(zip(questions, results, strict=True))
        if self.processes.leads:
            stock = {question: own[self.stock.name] for question, own in found.items() if self.stock.name in own}
            _warn_of_cuts([one for one in questions if one in stock and stock[one].get("is_cut")])
        return {one.name: [found[question][one.name] for question in questions] for one in candidates}

    def map(self, questions: Sequence[Question], work: Callable[[Question], Result], title: str) -> list[Result]:
        """The processes share the `work`, image by image."""
        groups = by_image(questions)
        with closing(step for step in self.progress(questions, title)) as steps:  # before any error is printed
            next(steps, None)  # a step counts as done when the next is taken
            results = self.processes.map(
                groups, lambda own: [*map(work, own)], lambda own: [next(steps, None) for _ in own]
            )
        found = dict(zip(chain(*groups), chain(*results), strict=True))
        return [found[question] for question in questions]

    def has_replies(self, question: Question, candidates: Sequence[Candidate]) -> bool:
        return all(self.work.file("replies", self._key(question, one), ".json").exists() for one in candidates)

    def replies_to(self, question: Question, candidates: Sequence[Candidate]) -> dict[str, StoredReply]:
        inputs = cache(partial(self._inputs, question))

        def stored(one: Candidate) -> StoredReply:
            reply = partial(self._reply, one, question, partial(inputs, _for_processor(one)))
            return self.work.value("replies", self._key(question, one), reply)

        with _naming(question):
            return {one.name: stored(one) for one in candidates}

    def times(self, candidates: Sequence[Candidate], questions: Sequence[Question]) -> dict[str, list[float]]:
        """Seconds from the image file to the finished reply. For each question, all candidates run in turn."""
        return self.processes.from_leader(partial(self._times, candidates, questions))

    def _times(self, candidates: Sequence[Candidate], questions: Sequence[Question]) -> dict[str, list[float]]:
        warm_up = cache(lambda: [self._time(one, questions[0]) for one in _unlike(candidates)])

        def measure(turn: int, question: Question) -> dict[str, float]:
            warm_up()
            first = turn % len(candidates)  # nobody always runs first
            return {one.name: self._time(one, question) for one in (*candidates[first:], *candidates[:first])}

        rounds = []
        for turn, question in enumerate(self.progress(questions, "timing")):
            key = describe(device_of(self.model)), {one.name: self._key(question, one) for one in candidates}
            rounds.append(self.work.value("times", key, partial(measure, turn, question)))
        return {one.name: [seconds[one.name] for seconds in rounds] for one in candidates}

    def _key(self, question: Question, candidate: Candidate) -> object:
        values = candidate.settings and as_hashed(candidate.settings.to_dict())
        return self.setup_of(candidate), self.decoding(question), question.image_digest, question.prompt, values

    def _inputs(self, question: Question, settings: PruningSettings | None) -> BatchFeature:
        return self.engine.inputs([_dialogue(question)], settings)

    def _answer(self, engine: Engine, candidate: Candidate, question: Question, prompt: Prompt) -> Reply:
        options = RequestOptions(self.decoding(question)["max_new_tokens"], pruning=candidate.settings)
        return engine.complete([prompt], [Completion(options)])[0]

    def _time(self, candidate: Candidate, question: Question) -> float:
        engine = self.engine_of(candidate, cache_bytes=0)
        wait_for(self.model)
        start = perf_counter()
        with _naming(question):
            self._answer(engine, candidate, question, _dialogue(question))
        return perf_counter() - start

    def _reply(self, candidate: Candidate, question: Question, make_inputs: Callable[[], BatchFeature]) -> StoredReply:
        engine = self.engine_of(candidate, CACHE_BYTES if candidate.settings else 0)
        reply = self._answer(engine, candidate, question, self._encoded(candidate, question, make_inputs()))
        return {
            "text": scored_text(self.processor, reply.answer_ids),
            "cache_bytes": reply.cache_bytes,
            "keep": reply.report.keep,
            "tower_keep": reply.report.tower_keep,
            "is_cut": reply.finish_reason == "length",
        }

    def _encoded(self, candidate: Candidate, question: Question, inputs: BatchFeature) -> BatchFeature:
        config = self.model.config
        if not candidate.settings and (config.uses_mrope or config.stock_model_type == "internvl"):
            return inputs  # these stock classes cannot take our encoder outputs
        settings = candidate.settings or NoPruning()
        key = self.features_key(question, settings, self.setup_of(candidate))
        return (self.engine_of(candidate) if candidate.settings else self.engine).encode(
            inputs, settings, partial(self._stored_features, key)
        )

    def attention(self, question: Question) -> Tensor:
        """`last_token_attention` in the unpruned model: (layers, heads, visual tokens)."""
        unpruned = self.candidate("none", NoPruning())

        def measure() -> dict[str, Tensor]:
            inputs = self._encoded(unpruned, question, self._inputs(question, None))
            return {"attention": last_token_attention(self.model, inputs)}

        with _naming(question):
            key = self.setup, question.image_digest, question.prompt
            return self.work.tensors("attention", key, measure)["attention"]

    def features_key(self, question: Question, settings: PruningSettings, setup: Json | None = None) -> object:
        """All that the encoder's output depends on. A method that selects its tokens there shares with no other."""
        selects = self.model.config.resolve_pruning(settings).encoder.selector is not None
        tower = settings.to_dict() if selects else settings.tower and settings.tower.to_dict()
        key = setup or self.setup, question.image_digest, tower, settings.changes_tower, settings.needs_attention_stats
        return *key, PER_TOKEN

    def _stored_features(self, key: object, encode: Callable[[], LeanImageOutput]) -> LeanImageOutput:
        stored = self.work.tensors("features", key, partial(self._encode, encode))
        return LeanImageOutput(**{name: [tensor.to(device_of(self.model))] for name, tensor in stored.items()})

    def _encode(self, encode: Callable[[], LeanImageOutput]) -> dict[str, Tensor]:
        return {name: values.cpu() for name, values in encode().per_token().items()}


def _dialogue(question: Question) -> Dialogue:
    return [Message("user", [Medium("image", question.read_image(), is_read=True), question.prompt])]


def scored_text(processor: ProcessorMixin, token_ids: Sequence[int]) -> str:
    """A reply as the metrics read it. Special tokens count as a space: they may be all that parts a table's cells."""
    special_ids = {index for index, token in processor.tokenizer.added_tokens_decoder.items() if token.special}
    runs = groupby(token_ids, special_ids.__contains__)
    parts = (processor.decode([*run], skip_special_tokens=True) for is_special, run in runs if not is_special)
    return " ".join(parts).strip()


@contextmanager
def _naming(question: Question) -> Iterator[None]:
    """A score without one of its questions would mislead, so its fault ends the run. The work so far is kept."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError) and not is_out_of_memory(error):
            error.add_note(f"This was at {question.where}.")
            raise
        raise InputError(f"{question.where}: {cause_of(error)}") from error


def _for_processor(candidate: Candidate) -> PruningSettings | None:
    """None for all that can share the stock processor's output."""
    tower = candidate.settings and candidate.settings.tower
    return NoPruning(tower=tower) if tower and tower.in_processor else None


def _warn_of_cuts(cut: Sequence[Question]) -> None:
    """A short answer stands at a reply's start, but a long one needs all of it."""
    if long := [question for question in cut if METRICS[question.metric].new_tokens > SHORT_TOKENS]:
        warnings.warn(
            f"{len(long)} of the stock model's long replies reached the most new tokens, first at {long[0].where}. "
            "What is cut off counts as missing. Raise --max-new-tokens.",
            stacklevel=3,
        )


def _unlike(candidates: Sequence[Candidate]) -> list[Candidate]:
    """One candidate for each way of encoding, which is enough to warm up."""
    ways = {(one.quantize, bool(one.settings and one.settings.changes_tower)): one for one in candidates}
    return [*ways.values()]
