"""Our models as lmms-eval calls them. Its own `huggingface` model would load them without their heads."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from accelerate import PartialState
from lmms_eval.api.model import lmms

from ..answering.answerer import Answerer, Sources
from ..conversions.hub_source import with_options
from ..conversions.loading import load, load_config, load_processor, own_or_auto
from ..conversions.quantized import fixed_dtype
from ..hardware import pick_device, pick_dtype
from ..processors.chat_inputs import Dialogue
from ..processors.image_files import IMAGE_SUFFIXES
from ..pruning_files import read_pruning

DECODING = ("max_new_tokens", "num_beams", "do_sample", "temperature", "top_p", "top_k")
DEFAULT_STOP = "\n\n"  # lmms-eval gives it to every task that names none, and its own models do not stop there
AUDIO_SUFFIXES = {".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".opus"}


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
        **fields: Any,
    ) -> None:
        super().__init__()
        if pruning is not None and fields:
            raise ValueError(f"Give either the file {pruning} or the settings {', '.join(fields)}, not both.")
        source = with_options(pretrained, revision=revision)
        config, processes = load_config(source), PartialState()
        settings = fields or own_or_auto(config) if pruning is None else read_pruning(pruning)
        self.device = processes.device if processes.num_processes > 1 else pick_device(device or "auto")
        chosen = fixed_dtype(config, dtype) or pick_dtype(self.device, config.dtype, dtype)
        self.model = load(source, settings, dtype=chosen, device_map=self.device)
        self.answerer, self.batch_size = Answerer(config, load_processor(source)), int(batch_size)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [
            answer for batch in self._batches([request.args for request in requests]) for answer in self._answers(batch)
        ]

    def _batches(self, requests: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Neighbours that decode alike."""
        for _, alike in groupby(requests, lambda request: request[1]):
            run = [*alike]
            yield from (run[start : start + self.batch_size] for start in range(0, len(run), self.batch_size))

    def _answers(self, batch: Sequence[Any]) -> list[str]:
        asked = batch[0][1]
        options = {"max_new_tokens": self.answerer.max_new_tokens, "do_sample": bool(asked.get("temperature"))}
        options |= {name: asked[name] for name in DECODING if asked.get(name)}
        inputs = self.answerer.inputs([self._dialogue(*request) for request in batch])
        rows = self.model.generate(**inputs.to(self.device, self.model.dtype), **options)
        texts = self.answerer.processor.batch_decode(rows[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        until = asked.get("until") or []
        for stop in [until] if isinstance(until, str) else until:
            if stop and stop != DEFAULT_STOP:
                texts = [text.strip().partition(stop)[0] for text in texts]
        return [text.strip() for text in texts]

    def _dialogue(self, question: str, _: Any, to_visuals: Any, index: int, task: str, split: str) -> Dialogue:
        """A task may mark the images' places, but they come first."""
        visuals = to_visuals(self.task_dict[task][split][index]) or []
        sources = Sources(*([one for one in visuals if _kind(one) == kind] for kind in Sources._fields))
        return Dialogue(self.answerer.read(sources), [question.replace("<image>", "").strip()])

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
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
