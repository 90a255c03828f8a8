"""From requests to a model's inputs, within limits. No weights are needed, so a request can be refused early."""

import json
from collections.abc import Sequence
from math import inf

import torch
from PIL import Image
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.processors.chat_inputs import Template, dialogue_inputs
from leanvlm.processors.chat_message import Dialogue, Medium, Message, map_media, media_in, sources_in, texts_in
from leanvlm.processors.control_tokens import forging_tokens, require_absent, reserved_tokens
from leanvlm.processors.conversations import MessageDict
from leanvlm.processors.device_processing import on_device
from leanvlm.processors.media.image_files import RAISING_PIXELS
from leanvlm.processors.media.image_limits import require_fitting_images, size_within
from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.input_limits import IMAGES_OF_PIXELS, Limits
from leanvlm.processors.media.video_reading import Video, read_video
from leanvlm.processors.processing_idefics3 import choosing_tiles
from leanvlm.utils.checks import InputError

from ..storage.files import Json
from .chat_template import fully_written, template_arguments, variables_of
from .locking import in_turn
from .messages import Sources, parse_messages, require_words
from .options import PLAIN, RequestOptions
from .tool_replies import response_template
from .tools import as_plain_text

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
    max_pixels: int | None = None  # to which images are scaled down

    @property
    def context(self) -> int:
        return self.config.text_config.max_position_embeddings

    def dialogue(self, messages: Sequence[MessageDict], options: RequestOptions = PLAIN) -> Dialogue:
        """Parse and check a conversation, and read its media."""
        return self.read_media(self.checked(parse_messages(messages), options))

    @in_turn
    def checked(self, dialogue: Dialogue, options: RequestOptions = PLAIN) -> Dialogue:
        """Refuse all that can be told without decoding the media. The chat template writes all of the result."""
        _require_turn(dialogue[-1], options.continue_final_message)
        written, template = self.as_written(dialogue, options)
        asides = [*(one.tool_calls for one in written), template.get("tools")]
        others = [json.dumps(one, ensure_ascii=False, default=str) for one in asides if one]
        others += [one for one in (*template.values(), *(own.tool_call_id for own in written)) if isinstance(one, str)]
        texts = [*texts_in(written), *others]
        self.limits.check_characters("".join(texts), self.context)
        self._require_plain(written, others)
        tokens = len(self.processor.tokenizer.tokenize("".join(texts)))
        self.limits.check_tokens(tokens, self.context, "The question" if len(texts) == 1 else "The text alone")
        if max(options.logit_bias or [0]) >= (size := self.config.text_config.vocab_size):
            raise InputError(f"logit_bias has the id {max(options.logit_bias or [0])}, and the ids end at {size - 1}.")
        self.check_media(self.with_max_pixels(dialogue, options))
        whole = fully_written(self.processor, written)  # tools as text are written again for the prompt
        return self.with_max_pixels(whole if written is dialogue else dialogue, options)

    def _require_plain(self, dialogue: Dialogue, others: Sequence[str]) -> None:
        """Each text is checked, and so is their join, since a token may be split between two parts."""
        reserved = reserved_tokens(self.processor)
        forging = forging_tokens(self.processor) if any(one.role == "assistant" for one in dialogue) else {}
        for message in dialogue:
            tokens, name = (forging, "earlier answer") if message.role == "assistant" else (reserved, "question")
            for text in dict.fromkeys([*message.texts, "".join(message.texts)]):
                require_absent(self.processor, tokens, text, name)
        for text in others:
            require_absent(self.processor, reserved, text, "tool or template argument")

    @property
    def response_template(self) -> Json | None:
        """How its replies call tools. None if the chat template takes none, or transformers cannot read the calls."""
        if "tools" not in variables_of(self.processor):
            return None
        template = response_template(self.processor, self.config.stock_model_type)
        return template if template and "tool_calls" in template["fields"] else None

    def as_written(self, dialogue: Dialogue, options: RequestOptions) -> tuple[Dialogue, Json]:
        """The messages and the further arguments for the chat template."""
        knows_tools = _has_tools(dialogue, options) and self.response_template is not None
        if not knows_tools and (options.required_tools or _has_tools(dialogue, PLAIN)):
            dialogue = as_plain_text(dialogue, options.required_tools)
        return dialogue, template_arguments(self.processor, options, knows_tools)

    def with_max_pixels(self, dialogue: Dialogue, options: RequestOptions) -> Dialogue:
        """Each image gets the lowest of its own limit, the request's and the engine's."""

        def limited(medium: Medium) -> Medium:
            limits = medium.max_pixels, options.max_pixels, self.max_pixels
            return medium._replace(max_pixels=min(filter(None, limits), default=None))

        return map_media(dialogue, limited) if options.max_pixels or self.max_pixels else dialogue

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
        images = [one for one in media_in(dialogue) if one.kind == "image"]
        least = min(filter(None, (one.max_pixels for one in images)), default=None)
        require_fitting_images(self.processor, [one.source for one in images], self.limits, self.context, least)

    def read(self, sources: Sources) -> list[Medium]:
        """The media for a `Chat`."""
        self.check_media(dialogue := self.with_max_pixels([Message("user", sources.as_parts())], PLAIN))
        return media_in(self.read_media(dialogue))

    def read_media(self, dialogue: Dialogue) -> Dialogue:
        """Decode the images and videos of a checked conversation, where that is still to do."""
        most, pixels = IMAGES_OF_PIXELS * (Image.MAX_IMAGE_PIXELS or inf), 0

        def read(medium: Medium) -> Medium:
            nonlocal pixels
            if medium.is_read or medium.kind == "audio":
                return _scaled(medium)
            source: Image.Image | Video
            if medium.kind == "image":
                source = read_image(medium.source, allow_urls=self.allow_urls)
                pixels += source.width * source.height
            else:
                source = read_video(medium.source, self.frames, allow_urls=self.allow_urls, limits=self.limits)
                pixels += source.frames[..., 0].size
            if pixels > most:
                raise InputError(f"The images and frames have over {most} pixels. Give fewer, or {RAISING_PIXELS}")
            return _scaled(medium._replace(source=source, is_read=True))

        return map_media(dialogue, read)

    @in_turn
    def inputs(
        self,
        dialogues: Sequence[Dialogue],
        pruning: PruningSettings | None = None,
        device: torch.device | None = None,
        template: Template | None = None,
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
        return self._processed(processor, dialogues, "The prompt", template)

    def _try_first_images(self, processor: ProcessorMixin, dialogue: Dialogue) -> None:
        """Each try has as many as would just pass the limit, judged by the one before."""
        count = 2
        while count < len(sources_in(dialogue, "image")):
            part = _with_first_images(dialogue, count)
            inputs = self._processed(processor, [part], f"With its first {count} images alone, the prompt")
            tokens = inputs["input_ids"].shape[1]
            too_many = count * self.limits.most_tokens(self.context) // tokens + 1
            count = min(max(too_many, count + count // 2), 8 * count)

    def _processed(
        self, processor: ProcessorMixin, dialogues: Sequence[Dialogue], what: str, template: Template | None = None
    ) -> BatchFeature:
        inputs = dialogue_inputs(processor, dialogues, template, allow_urls=self.allow_urls, limits=self.limits)
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, what)
        return inputs


def _require_turn(last: Message, continues: bool) -> None:
    if continues and not (last.role == "assistant" and "".join(last.texts).strip()):
        raise InputError("continue_final_message needs a conversation that ends with an assistant's text. Add that.")
    is_asked = last.role == "tool" or (last.role == "user" and (media_in([last]) or "".join(last.texts).strip()))
    if not (continues or is_asked):
        going_on = " To go on with the assistant's, set continue_final_message." * (last.role == "assistant")
        raise InputError(
            f"There is nothing to answer. End the conversation with a user's message that is not empty.{going_on}"
        )


def _has_tools(dialogue: Dialogue, options: RequestOptions) -> bool:
    return bool(options.tools) or any(one.tool_calls or one.role == "tool" for one in dialogue)


def _scaled(medium: Medium) -> Medium:
    if medium.kind != "image":
        return medium
    image = medium.source
    size = size_within(image.width, image.height, medium.max_pixels)
    return medium if size == image.size else medium._replace(source=image.resize(size, Image.Resampling.LANCZOS))


def _with_first_images(dialogue: Dialogue, count: int) -> Dialogue:
    places = iter(range(count))
    return map_media(dialogue, lambda one: None if one.kind == "image" and next(places, None) is None else one)
