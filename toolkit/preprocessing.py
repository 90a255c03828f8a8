"""From requests to a model's inputs, within limits. No weights are needed, so a request can be refused early."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin

from leanvlm.models.idefics3.processing_idefics3 import choosing_tiles
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.processors.chat_inputs import KINDS, Dialogue, Media, Turn, check_question, dialogue_inputs, dialogue_text
from leanvlm.processors.checks import require_known
from leanvlm.processors.control_tokens import require_plain_text, require_valid_text, without_control_tokens
from leanvlm.processors.conversations import Message, as_batch
from leanvlm.processors.media.audio_reading import AudioSource
from leanvlm.processors.media.image_limits import require_fitting_images
from leanvlm.processors.media.image_reading import ImageSource, read_image
from leanvlm.processors.media.input_limits import Limits
from leanvlm.processors.media.media_sources import FileSource
from leanvlm.processors.media.video_reading import read_video

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TYPES = {spelling.format(kind): kind for kind in KINDS for spelling in ("{}", "{}_url", "input_{}")}
TYPES |= dict.fromkeys(("text", "input_text", "output_text"), "text")
FEW_IMAGES = 8  # a prompt with more is tried with a part of them first


class Sources(NamedTuple):
    """A request's media, before they are read."""

    images: Sequence[ImageSource] = ()
    clips: Sequence[AudioSource] = ()
    videos: Sequence[FileSource] = ()


def parse_messages(messages: Sequence[Message]) -> tuple[Sources, list[Turn]]:
    """As transformers' chat templates or OpenAI's API spell them."""
    (messages, *_), is_batch = as_batch(messages)
    if is_batch:
        raise ValueError("Give one conversation, a list of messages. For several, use answer_batch.")
    sources: dict[str, list[Any]] = {kind: [] for kind in KINDS}
    turns = []
    for message in messages:
        require_known(message["role"], ROLES, "role")
        content, parts = message["content"], list[str | int]()
        for kind, value in map(_part, content) if isinstance(content, list | tuple) else [("text", content)]:
            if kind != "text":
                sources[kind].append(value)
                parts.append(KINDS.index(kind))
            elif isinstance(value, str):
                parts.append(value)
            else:
                raise ValueError(f"A message's content is a string, or a list of typed parts; got {value!r:.80}.")
        turns.append(Turn(ROLES[str(message["role"])], parts))
    if turns[-1].role != "user" or not any(isinstance(part, int) or part.strip() for part in turns[-1].parts):
        raise ValueError("There is nothing to answer. End the conversation with a user's message that is not empty.")
    return Sources(*sources.values()), turns


def _part(part: object) -> tuple[str, object]:
    if not isinstance(part, Mapping):
        raise ValueError(f'A part of a message is a dict, such as {{"type": "text", "text": "..."}}; got {part!r:.80}.')
    require_known(name := str(part.get("type")), TYPES, "type of content")
    keys = name, TYPES[name], f"{TYPES[name]}_url", "url", "path", "base64"
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, Mapping) and "array" not in value:
        value = value.get("url", value.get("data"))
    if value is None:
        raise ValueError(f"A part of type {name!r} has no content. Give it under the key {name!r}.")
    return TYPES[name], value


def _require_rendered(processor: ProcessorMixin, dialogue: Dialogue) -> None:
    """Some chat templates skip a system message. Each one's text is replaced by a mark, which must come through."""
    marks = {place: f"system{place}mark" for place, turn in enumerate(dialogue.layout) if turn.role == "system"}
    layout = [
        Turn(role, [marks.get(place, part) if isinstance(part, str) else part for part in parts])
        for place, (role, parts) in enumerate(dialogue.layout)
    ]
    try:
        text = dialogue_text(processor, dialogue._replace(layout=layout))
    except TemplateError as error:
        raise ValueError(f"The chat template refuses this conversation: {error}. Change its messages.") from error
    if not all(mark in text for mark in marks.values()):
        raise ValueError("This model's chat template drops the system prompt. Put that text into the question.")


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

    def check_sources(self, sources: Sources) -> None:
        """All that can be told without decoding them."""
        self.limits.check_count(sum(map(len, sources)))
        if sources.clips and not self.config.supports_audio:
            raise ValueError("This model takes no audio. Leave it out, or give a converted Megrez-O as --model.")
        if sources.videos and not self.config.supports_video:
            raise ValueError("This model takes no video. Give some of its frames as images, or another --model.")
        require_fitting_images(self.processor, sources.images, self.limits, self.context)

    def read(self, sources: Sources) -> Media:
        self.check_sources(sources)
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

    def checked_messages(self, messages: Sequence[Message]) -> tuple[Sources, list[Turn]]:
        """`parse_messages`, with the texts checked."""
        sources, layout = parse_messages(messages)
        texts = [(role, part) for role, parts in layout for part in parts if isinstance(part, str)]
        self.limits.check_characters("".join(text for _, text in texts), self.context)
        for role, text in texts:
            if role == "assistant":
                require_valid_text(text, "earlier answer")
            else:
                require_plain_text(self.processor, text)
        return sources, layout

    def dialogue(self, messages: Sequence[Message]) -> Dialogue:
        """Check a conversation, and read its media. Earlier answers lose any special tokens that they spell."""
        sources, layout = self.checked_messages(messages)
        texts = [part for _, parts in layout for part in parts if isinstance(part, str)]
        plain = partial(without_control_tokens, self.processor)
        layout = [Turn(role, [plain(one) if isinstance(one, str) else one for one in parts]) for role, parts in layout]
        dialogue = Dialogue(self.read(sources), texts, layout)
        _require_rendered(self.processor, dialogue)
        return dialogue

    def inputs(self, dialogues: Sequence[Dialogue], pruning: PruningSettings | None = None) -> BatchFeature:
        """A batch on the CPU. Far too many words or images are refused without processing them all.

        Given `pruning`, it lacks the tiles that those settings skip, and so serves them alone.
        """
        processor = processor_for(self.processor, self.config, pruning)
        for dialogue in dialogues:
            self.limits.check_characters("".join(dialogue.turns), self.context)
            require_fitting_images(self.processor, dialogue.media.images, self.limits, self.context)
            if len(dialogue.media.images) > FEW_IMAGES:
                self._try_first_images(processor, dialogue)
        return self._checked(processor, dialogues, "The prompt")

    def _try_first_images(self, processor: ProcessorMixin, dialogue: Dialogue) -> None:
        """Each try has as many as would just pass the limit, judged by the one before."""
        count, media = 2, dialogue.media
        while count < len(media.images):
            part = dialogue._replace(media=media._replace(images=media.images[:count]))
            inputs = self._checked(processor, [part], f"With its first {count} images alone, the prompt")
            tokens = inputs["input_ids"].shape[1]
            too_many = count * self.limits.most_tokens(self.context) // tokens + 1
            count = min(max(too_many, count + count // 2), 8 * count)

    def _checked(self, processor: ProcessorMixin, dialogues: Sequence[Dialogue], what: str) -> BatchFeature:
        inputs = dialogue_inputs(processor, dialogues, allow_urls=self.allow_urls, limits=self.limits)
        self.limits.check_tokens(inputs["input_ids"].shape[1], self.context, what)
        return inputs
