"""Our models as lmms-eval calls them. Its own `huggingface` model would load them without their heads."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NoReturn, Protocol

from accelerate import PartialState
from lmms_eval.api.model import lmms

from leanvlm.processors.chat_message import Dialogue
from leanvlm.processors.media.image_files import IMAGE_SUFFIXES
from leanvlm.utils.checks import InputError

from ..engine.completions import Completion
from ..engine.engine import Engine
from ..engine.messages import Sources, with_question
from ..engine.options import split_options
from ..runtime.settings_file import read_pruning
from ..storage.files import Json

DECODING = ("max_new_tokens", "num_beams", "do_sample", "temperature", "top_p", "top_k")
DEFAULT_STOP = "\n\n"  # lmms-eval gives it to every task that names none, and its own models do not stop there
BATCHES_AT_ONCE = 4  # a task may hand over its images decoded, so only so many are held
AUDIO_SUFFIXES = {".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".opus"}
ToVisuals = Callable[[object], list[Any] | None]
Arguments = tuple[str, Json, ToVisuals, int, str, str]  # question, decoding options, its media, index, task and split


class Instance(Protocol):
    args: Arguments


class LeanVLM(lmms):
    """For tasks that generate.

    Args:
        pretrained: A Hub id or a folder, stock or converted.
        pruning: A settings file, such as `leanvlm tune` writes.
        **fields: Settings, such as `method=fastv,keep=0.5`. With neither, a converted model's own, or else `auto`.
    """

    def __init__(
        self,
        pretrained: str,
        pruning: str | None = None,
        batch_size: int | str = 1,
        device: str | None = None,
        dtype: str = "auto",
        max_batch_size: int | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        **fields: object,
    ) -> None:
        super().__init__()
        if pruning is not None and fields:
            raise InputError(f"Give either the file {pruning} or the settings {', '.join(fields)}, not both.")
        processes, settings = PartialState(), (fields or None) if pruning is None else read_pruning(pruning)
        place = processes.device if processes.num_processes > 1 else device
        self.engine = Engine(pretrained, settings, device=place, dtype=dtype, revision=revision, quantize=quantize)
        self.model, self.device, self.batch_size = self.engine.model, self.engine.loader.device, int(batch_size)

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        """Neighbours that decode alike go to the engine together."""
        answers = []
        for asked, alike in groupby((one.args for one in requests), lambda request: request[1]):
            while batch := [*islice(alike, self.batch_size * BATCHES_AT_ONCE)]:
                answers += self._answers(batch, asked)
        return answers

    def _answers(self, batch: Sequence[Arguments], asked: Json) -> list[str]:
        options: Json = {"do_sample": bool(asked.get("temperature"))}
        own, options = split_options(options | {name: asked[name] for name in DECODING if asked.get(name)})
        dialogues = [self.engine.checked(self._dialogue(*request)) for request in batch]
        replies = self.engine.complete(dialogues, [Completion(own) for _ in batch], self.batch_size, **options)
        texts, until = [reply.text for reply in replies], asked.get("until") or []
        for stop in [until] if isinstance(until, str) else until:
            if stop and stop != DEFAULT_STOP:
                texts = [text.partition(stop)[0] for text in texts]
        return [text.strip() for text in texts]

    def _dialogue(self, question: str, _: Json, to_visuals: ToVisuals, index: int, task: str, split: str) -> Dialogue:
        """A task may mark the images' places, but they come first."""
        visuals = to_visuals(self.task_dict[task][split][index]) or []
        sources = Sources(*([one for one in visuals if _kind(one) == kind] for kind in Sources._fields))
        return with_question((), sources.as_parts(), question.replace("<image>", "").strip())

    def loglikelihood(self, requests: Sequence[Instance]) -> NoReturn:
        raise NotImplementedError("leanvlm answers only tasks whose output_type is generate_until.")

    generate_until_multi_round = loglikelihood


def _kind(visual: object) -> str:
    """The field of `Sources`. As in lmms-eval, a file is a video unless its suffix says otherwise."""
    if isinstance(visual, str | os.PathLike):
        name = os.fsdecode(visual)
        suffix = Path(name).suffix.lower()
        if suffix in IMAGE_SUFFIXES or name.startswith("data:image/"):
            return "images"
        return "clips" if suffix in AUDIO_SUFFIXES else "videos"
    if isinstance(visual, Mapping):
        return "clips" if "array" in visual else "videos"
    return "videos" if isinstance(visual, bytes) else "images"
