"""From requests to a model's inputs, within limits. No weights are needed, so a request can be refused early."""

from collections.abc import Sequence
from math import inf

import torch
from PIL import Image
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.processors.chat_inputs import dialogue_inputs
from leanvlm.processors.chat_message import Dialogue, Medium, Message, map_media, media_in, sources_in, texts_in
from leanvlm.processors.control_tokens import forging_tokens, require_absent, require_plain_text
from leanvlm.processors.conversations import MessageDict
from leanvlm.processors.device_processing import on_device
from leanvlm.processors.media.image_files import RAISING_PIXELS
from leanvlm.processors.media.image_limits import require_fitting_images
from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.input_limits import IMAGES_OF_PIXELS, Limits
from leanvlm.processors.media.video_reading import Video, read_video
from leanvlm.processors.processing_idefics3 import choosing_tiles
from leanvlm.utils.checks import InputError

from .chat_template import fully_written
from .locking import in_turn
from .messages import Sources, parse_messages, require_words

FEW_IMAGES = 8  # a prompt with more is tried with a part of them first


def processor_for(
    processor: ProcessorMixin, config: PreTrainedConfig, pruning: PruningSettings | None
) -> ProcessorMixin:
    """One that writes the stock prompt, and makes no tile that these settings let it leave out."""
    if pruning is None or pruning.tower is None or not pruning.tower.in_processor:
        return processor
    return choosing_tiles(processor, pruning.tower, config.vision_config.image_size, keeps_prompt=True)


class Preprocessor:
    config: PreTrainedConfig
    processor: ProcessorMixin
    limits: Limits
    frames: int  # how many to take of each video
    allow_urls: bool

    @property
    def context(self) -> int:
        return self.config.text_config.max_position_embeddings

    def dialogue(self, messages: Sequence[MessageDict]) -> Dialogue:
        """Parse and check a conversation, and read its media."""
        return self.read_media(self.checked(parse_messages(messages)))

    @in_turn
    def checked(self, dialogue: Dialogue) -> Dialogue:
        """Refuse all that can be told without decoding the media. The chat template writes all of the result."""
        last, texts = dialogue[-1], texts_in(dialogue)
        if last.role != "user" or not (media_in([last]) or "".join(last.texts).strip()):
            raise InputError(
                "There is nothing to answer. End the conversation with a user's message that is not empty."
            )
        self.limits.check_characters("".join(texts), self.context)
        forging = forging_tokens(self.processor) if any(one.role == "assistant" for one in dialogue) else {}
        for message in dialogue:
            for text in message.texts:
                if message.role == "assistant":
                    require_absent(self.processor, forging, text, "earlier answer")
                else:
                    require_plain_text(self.processor, text)
        tokens = len(self.processor.tokenizer.tokenize("".join(texts)))
        self.limits.check_tokens(tokens, self.context, "The question" if len(texts) == 1 else "The text alone")
        self.check_media(dialogue)
        return fully_written(self.processor, dialogue)

    def check_question(self, question: str) -> None:
        """All that can be told from its words alone."""
        require_words(alone := [Message("user", [question])])
        self.checked(alone)

    def check_media(self, dialogue: Dialogue) -> None:
        self.limits.check_count(len(media_in(dialogue)))
        if sources_in(dialogue, "audio") and not self.config.supports_audio:
            raise InputError("This model takes no audio. Leave it out, or give a converted Megrez-O as --model.")
        if sources_in(dialogue, "video") and not self.config.supports_video:
            raise InputError("This model takes no video. Give some of its frames as images, or another --model.")
        require_fitting_images(self.processor, sources_in(dialogue, "image"), self.limits, self.context)

    def read(self, sources: Sources) -> list[Medium]:
        """The media for a `Chat`."""
        self.check_media(dialogue := [Message("user", sources.as_parts())])
        return media_in(self.read_media(dialogue))

    def read_media(self, dialogue: Dialogue) -> Dialogue:
        """Decode the images and videos of a checked conversation, where that is still to do."""
        most, pixels = IMAGES_OF_PIXELS * (Image.MAX_IMAGE_PIXELS or inf), 0

        def read(medium: Medium) -> Medium:
            nonlocal pixels
            if medium.is_read or medium.kind == "audio":
                return medium
            source: Image.Image | Video
            if medium.kind == "image":
                source = read_image(medium.source, allow_urls=self.allow_urls)
                pixels += source.width * source.height
            else:
                source = read_video(medium.source, self.frames, allow_urls=self.allow_urls, limits=self.limits)
                pixels += source.frames[..., 0].size
            if pixels > most:
                raise InputError(f"The images and frames have over {most} pixels. Give fewer, or {RAISING_PIXELS}")
            return medium._replace(source=source, is_read=True)

        return map_media(dialogue, read)

    @in_turn
    def inputs(
        self, dialogues: Sequence[Dialogue], pruning: PruningSettings | None = None, device: torch.device | None = None
    ) -> BatchFeature:
        """A batch on the CPU, whose pixels may be on `device`. Far too many images are refused early.

        Given `pruning`, it lacks the tiles that those settings skip, and so serves them alone.
        """
        processor = processor_for(self.processor, self.config, pruning)
        if device is not None and device.type != "cpu":
            processor = on_device(processor, device)
        for dialogue in dialogues:
            require_fitting_images(self.processor, images := sources_in(dialogue, "image"), self.limits, self.context)
            if len(images) > FEW_IMAGES:
                self._try_first_images(processor, dialogue)
        return self._processed(processor, dialogues, "The prompt")

    def _try_first_images(self, processor: ProcessorMixin, dialogue: Dialogue) -> None:
        """Each try has as many as would just pass the limit, judged by the one before."""
        count = 2
        while count < len(sources_in(dialogue, "image")):
            part = _with_first_images(dialogue, count)
            inputs = self._processed(processor, [part], f"With its first {count} images alone, the prompt")
            tokens = inputs["input_ids"].shape[1]
            too_many = count * self.limits.most_tokens(self.context) // tokens + 1
            count = min(max(too_many, count + count // 2), 8 * count)

    def _processed(self, processor: ProcessorMixin, dialogues: Sequence[Dialogue], what: str) -> BatchFeature:
        inputs = dialogue_inputs(processor, dialogues, allow_urls=self.allow_urls, limits=self.limits)
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, what)
        return inputs


def _with_first_images(dialogue: Dialogue, count: int) -> Dialogue:
    places = iter(range(count))
    return map_media(dialogue, lambda one: None if one.kind == "image" and next(places, None) is None else one)
