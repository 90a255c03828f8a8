"""Putting questions to one model under several settings. Replies share work; timings share none."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from itertools import chain, groupby
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..answering.answerer import Answerer
from ..checkpoints import revision
from ..conversions.hub_source import Source
from ..faults import cause_of, is_device_fault
from ..hardware import describe, device_of, dtype_name, to_model
from ..models.common.image_output import PER_TOKEN, LeanImageOutput
from ..models.pruning.settings import NoPruning, PruningSettings
from ..processes import ALONE, Team
from ..processors.chat_inputs import Dialogue, Media
from ..processors.image_reading import read_image
from ..processors.input_limits import DEFAULT_LIMITS, Limits
from .metrics import METRICS, SHORT_TOKENS
from .questions import Question, by_image
from .timing import Contender, stock_twin, wait_for
from .work_folder import WorkFolder

Reply = dict[str, Any]  # text, cache_bytes, keep, tower_keep and perhaps is_cut
Progress = Callable[[Sequence[Any], str], Any]  # wraps a sequence, under a title


class Examiner:
    """With a `team`, all its processes make the same calls. They share the replies, and the leader does the timing.

    Without `new_tokens`, a reply may be as long as its question's metric says.
    """

    def __init__(
        self,
        source: Source,
        model: Any,
        processor: Any,
        work: WorkFolder,
        new_tokens: int | None,
        progress: Progress,
        team: Team = ALONE,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.model, self.processor, self.work, self.progress = model, processor, work, progress
        self.team, self.answerer = team, Answerer(model.config, processor, limits=limits)
        self.stock = Contender("stock", stock_twin(model))
        self.greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": new_tokens}
        self.special_ids = {index for index, token in processor.tokenizer.added_tokens_decoder.items() if token.special}
        self.setup: dict[str, object] = {
            "model": str(source),
            "revision": revision(source),
            "device": device_of(model).type,
            "dtype": dtype_name(model.dtype),
            "versions": {name: version(name) for name in ("leanvlm", "torch", "transformers")},
        }

    def contender(self, name: str, settings: PruningSettings) -> Contender:
        return Contender(name, self.model, self.model.config.pruning_settings(settings))

    def decoding(self, question: Question) -> dict[str, int | None]:
        """The options of `generate`."""
        return self.greedy | {"max_new_tokens": self.greedy["max_new_tokens"] or METRICS[question.metric].new_tokens}

    def replies(self, contenders: Sequence[Contender], questions: Sequence[Question]) -> dict[str, list[Reply]]:
        """Each contender's replies. The tower runs once per image for all settings that use it alike."""

        def about_image(own: list[Question]) -> list[dict[str, Reply]]:
            return [self._replies_to(question, contenders) for question in own]

        groups = by_image(questions)
        with closing(step for step in self.progress(questions, "answering")) as steps:  # before any error is printed
            next(steps, None)  # a step counts as done when the next is taken
            results = self.team.map(groups, about_image, lambda own: [next(steps, None) for _ in own])
        found = dict(zip(chain(*groups), chain(*results), strict=True))
        if self.team.leads:
            _warn_of_cuts(
                [question for question in questions if found[question].get(self.stock.name, {}).get("is_cut")]
            )
        return {one.name: [found[question][one.name] for question in questions] for one in contenders}

    def _replies_to(self, question: Question, contenders: Sequence[Contender]) -> dict[str, Reply]:
        inputs = cache(partial(self._inputs, question))
        with _naming(question):
            return {
                one.name: self.work.value(
                    "replies", self._key(question, one.settings), partial(self._reply, one, question, inputs)
                )
                for one in contenders
            }

    def times(self, contenders: Sequence[Contender], questions: Sequence[Question]) -> dict[str, list[float]]:
        """Seconds from the image file to the finished reply. For each question, all contenders run in turn."""
        return self.team.from_leader(partial(self._times, contenders, questions))

    def _times(self, contenders: Sequence[Contender], questions: Sequence[Question]) -> dict[str, list[float]]:
        warm_up = cache(lambda: [self._time(one, questions[0]) for one in _unlike(contenders)])

        def measure(turn: int, question: Question) -> dict[str, float]:
            warm_up()
            first = turn % len(contenders)  # nobody always runs first
            return {one.name: self._time(one, question) for one in (*contenders[first:], *contenders[:first])}

        rounds = []
        for turn, question in enumerate(self.progress(questions, "timing")):
            key = describe(device_of(self.model)), {one.name: self._key(question, one.settings) for one in contenders}
            rounds.append(self.work.value("times", key, partial(measure, turn, question)))
        return {one.name: [seconds[one.name] for seconds in rounds] for one in contenders}

    def _key(self, question: Question, settings: PruningSettings | None) -> Any:
        return (
            self.setup,
            self.decoding(question),
            question.image_digest,
            question.prompt,
            settings and settings.to_dict(),
        )

    def _inputs(self, question: Question) -> Any:
        inputs = self.answerer.inputs([Dialogue(Media([read_image(question.image)]), [question.prompt])])
        return to_model(inputs, self.model)

    def _text(self, sequences: Tensor, inputs: Any) -> str:
        """Special tokens count as a space: they may be all that parts the cells of a table."""
        runs = groupby(sequences[0, inputs["input_ids"].shape[1] :].tolist(), self.special_ids.__contains__)
        parts = (self.processor.decode([*run], skip_special_tokens=True) for is_special, run in runs if not is_special)
        return " ".join(parts).strip()

    @torch.no_grad()
    def _time(self, contender: Contender, question: Question) -> float:
        wait_for(self.model)
        start = perf_counter()
        with _naming(question):
            inputs = self._inputs(question)
            self._text(contender.model.generate(**inputs, **contender.options, **self.decoding(question)), inputs)
        return perf_counter() - start

    @torch.no_grad()
    def _reply(self, contender: Contender, question: Question, make_inputs: Callable[[], Any]) -> Reply:
        inputs, pixels = self.model.model.separate_media(make_inputs())
        settings = contender.settings or NoPruning()
        stored = self.work.tensors(
            "features",
            self.features_key(question, settings),
            partial(self._encode, inputs, pixels, settings),
        )
        images = LeanImageOutput(**{name: [tensor.to(device_of(self.model))] for name, tensor in stored.items()})
        if contender.settings is None and "places" in stored:  # a stock class with such positions cannot read these
            inputs = make_inputs()
        else:
            inputs |= {"mm_encoder_outputs": {"image": images}}
        decoding = self.decoding(question)
        options = {"output_pruning": True} if contender.settings else {"return_dict_in_generate": True}
        outputs = contender.model.generate(**inputs, use_cache=True, **contender.options, **decoding, **options)
        report = outputs.pruning[0] if contender.settings else None
        answered = outputs.sequences.shape[1] - inputs["input_ids"].shape[1] - 1  # cached tokens beyond the prompt
        parts = [part[:, :, answered:] for layer in outputs.cache.layers for part in (layer.keys, layer.values)]
        return {
            "text": self._text(outputs.sequences, inputs),
            "cache_bytes": sum(part.nbytes for part in parts),
            "keep": report.keep if report else 1.0,
            "tower_keep": report.tower_keep if report else 1.0,
            "is_cut": answered + 1 == decoding["max_new_tokens"],
        }

    def features_key(self, question: Question, settings: PruningSettings) -> Any:
        """All that the tower's output depends on. A method that tells the tower what it needs shares with no other."""
        steers = settings.needed_tokens(1000, self.model.config.text_config.num_hidden_layers) is not None
        tower = settings.to_dict() if steers else settings.tower and asdict(settings.tower)
        return self.setup, question.image_digest, tower, settings.changes_tower, settings.needs_cues

    def _encode(self, inputs: dict[str, Any], pixels: dict[str, Any], settings: PruningSettings) -> dict[str, Tensor]:
        images = self.model.model.encode_media(inputs, pixels, settings)["image"]
        return {name: torch.cat([*images[name]]).cpu() for name in PER_TOKEN if name in images}


@contextmanager
def _naming(question: Question) -> Iterator[None]:
    """A score without one of its questions would mislead, so its fault ends the run. The work so far is kept."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or is_device_fault(error):
            raise
        raise ValueError(f"{question.where}: {cause_of(error)}") from error


def _warn_of_cuts(cut: Sequence[Question]) -> None:
    """A short answer stands at a reply's start, but a long one needs all of it."""
    if long := [question for question in cut if METRICS[question.metric].new_tokens > SHORT_TOKENS]:
        warnings.warn(
            f"{len(long)} of the stock model's long replies reached the most new tokens, first at {long[0].where}. "
            "What is cut off counts as missing. Raise --max-new-tokens.",
            stacklevel=3,
        )


def _unlike(contenders: Sequence[Contender]) -> list[Contender]:
    """One contender for each way of running the tower, which is enough to warm up."""
    return list({bool(one.settings and one.settings.changes_tower): one for one in contenders}.values())
