"""Putting dialogues to a model, within limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..models.pruning.report import RowReport
from ..processors.chat_inputs import Dialogue, Media, check_question, dialogue_inputs
from ..processors.image_limits import require_fitting_images
from ..processors.image_reading import read_image
from ..processors.input_limits import DEFAULT_LIMITS, Limits
from ..processors.video_reading import FRAMES, read_video

FEW_IMAGES = 8  # a prompt with more is tried with a part of them first


class Sources(NamedTuple):
    """A request's media, before they are read."""

    images: Sequence[Any] = ()
    clips: Sequence[Any] = ()
    videos: Sequence[Any] = ()


class Reply(NamedTuple):
    text: str
    new_tokens: int
    report: RowReport

    def to_dict(self) -> dict[str, Any]:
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


@dataclass(frozen=True)
class Answerer:
    """Only `replies` needs the model, so a request can be refused before that is loaded.

    Args:
        config: The model's.
        frames: How many to take of each video.
    """

    config: Any
    processor: Any
    max_new_tokens: int = 256
    limits: Limits = DEFAULT_LIMITS
    frames: int = FRAMES
    allow_urls: bool = False

    @property
    def context(self) -> int:
        return self.config.text_config.max_position_embeddings

    def read(self, sources: Sources) -> Media:
        self.limits.check_count(sum(map(len, sources)))
        if sources.clips and not self.config.hears:
            raise ValueError("This model takes no audio. Leave it out, or give a converted Megrez-O as --model.")
        if sources.videos and not self.config.watches:
            raise ValueError("This model takes no video. Give some of its frames as images, or another --model.")
        require_fitting_images(self.processor, sources.images, self.limits, self.context)
        return Media(
            [read_image(image, allow_urls=self.allow_urls) for image in sources.images],
            sources.clips,
            [read_video(one, self.frames, allow_urls=self.allow_urls, limits=self.limits) for one in sources.videos],
        )

    def check_question(self, question: str) -> None:
        """All that can be told from its words alone."""
        self.limits.check_characters(question, self.context)
        check_question(self.processor, question)
        self.limits.check_tokens(len(self.processor.tokenizer.tokenize(question)), self.context, "The question")

    def inputs(self, dialogues: Sequence[Dialogue]) -> Any:
        """A batch on the CPU. Far too many words or images are refused without processing them all."""
        for media, turns in dialogues:
            self.limits.check_characters("".join(turns), self.context)
            require_fitting_images(self.processor, media.images, self.limits, self.context)
            if len(media.images) > FEW_IMAGES:
                self._try_first_images(media, turns)
        return self._checked(dialogues, "The prompt")

    def _try_first_images(self, media: Media, turns: Sequence[str]) -> None:
        """Each try has as many as would just pass the limit, judged by the one before."""
        count = 2
        while count < len(media.images):
            part = Dialogue(media._replace(images=media.images[:count]), turns)
            tokens = self._checked([part], f"With its first {count} images alone, the prompt")["input_ids"].shape[1]
            too_many = count * self.limits.most_tokens(self.context) // tokens + 1
            count = min(max(too_many, count + count // 2), 8 * count)

    def _checked(self, dialogues: Sequence[Dialogue], what: str) -> Any:
        inputs = dialogue_inputs(self.processor, dialogues, allow_urls=self.allow_urls, limits=self.limits)
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, what)
        return inputs

    def replies(self, model: Any, inputs: Any, **options: Any) -> list[Reply]:
        """A greedy answer for each row of `inputs`, which are on the model's device. `options` go to `generate`."""
        outputs = model.generate(
            **inputs, max_new_tokens=self.max_new_tokens, do_sample=False, num_beams=1, output_pruning=True, **options
        )
        ends = model.generation_config.eos_token_id
        rows = outputs.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        answers = [_until_end(row, ends if isinstance(ends, list) else [ends]) for row in rows]
        return [
            Reply(self.processor.decode(tokens, skip_special_tokens=True).strip(), len(tokens), report)
            for tokens, report in zip(answers, outputs.pruning, strict=True)
        ]


def _until_end(tokens: list[int], ends: list[int | None]) -> list[int]:
    """Without the padding that follows a row which ends before the others."""
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), len(tokens))]
