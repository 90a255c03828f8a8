"""Conversations with images and audio: their forms, and the prompt that each becomes."""

from collections import UserDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..utils.checks import InputError
from .call_arguments import Item, Lister, as_list, image_list, media_by_sample
from .media.audio_reading import AudioSource, is_array_clip
from .media.image_reading import ImageSource

IMAGE_TAG, AUDIO_TAG = "(<image>./</image>)", "(<audio>./</audio>)"
TYPES = {"text": "text", "image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}

MessageDict = Mapping[str, object]
TemplateInput = list[dict[str, Any]]  # messages for a chat template, whose content transformers annotates as text only


class ConvContent(UserDict[str, object]):
    """A message's content, with any of `text`, `image` and `audio`."""


class Conversation(UserDict[str, object]):
    """One message, with `role` and `content`."""


@dataclass
class Prompt:
    """One sample. Its text has a tag for each image and each clip."""

    text: str = ""
    images: list[ImageSource | None] = field(default_factory=list)
    clips: list[AudioSource | None] = field(default_factory=list)


def clip_list(audio: Any) -> list[AudioSource]:
    return [] if audio is None else [audio] if is_array_clip(audio) else as_list(audio)


def text_prompts(text: object) -> list[Prompt]:
    """One prompt per text, with None for each image and clip until `with_media` fills it in."""
    texts = as_list(text)
    if not texts or not all(isinstance(one, str) for one in texts):
        raise InputError(f"text must be a string or a list of strings; got {text!r:.80}.")
    return [Prompt(one, [None] * one.count(IMAGE_TAG), [None] * one.count(AUDIO_TAG)) for one in texts]


def with_media(prompts: list[Prompt], images: object, audio: object) -> list[Prompt]:
    """Replace each None among the prompts' media with the next of `images` or `audio`."""
    own_images = _filled([prompt.images for prompt in prompts], images, IMAGE_TAG, image_list, "image")
    own_clips = _filled([prompt.clips for prompt in prompts], audio, AUDIO_TAG, clip_list, "audio")
    return [*map(Prompt, (prompt.text for prompt in prompts), own_images, own_clips)]


def _filled(slots: list[list[Item]], given: object, tag: str, listed: Lister, kind: str) -> list[list[Item]]:
    counts = [sum(source is None for source in own) for own in slots]
    pairs = zip(slots, map(iter, media_by_sample(given, counts, tag, listed, kind)), strict=True)
    return [[next(group) if source is None else source for source in own] for own, group in pairs]


def as_batch(conversations: object) -> tuple[list[Sequence[MessageDict]], bool]:
    """The conversations as a batch, and whether the argument was a batch."""
    if not isinstance(conversations, list | tuple) or not conversations:
        raise InputError(
            "A conversation is a list of one or more messages, each with role and content; got "
            f"{conversations!r:.80}. Pass a plain prompt as text=."
        )
    is_batch = isinstance(conversations[0], list | tuple)
    batch = [*conversations] if is_batch else [conversations]
    for number, messages in enumerate(batch):
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(f"Conversation {number} must be a list of one or more messages; got {messages!r:.80}.")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or "content" not in message:
                raise InputError(
                    f"Message {index} of conversation {number} must be a dict with role and content; "
                    f"got {message!r:.80}."
                )
    return batch, is_batch


def render(
    messages: Sequence[MessageDict], tokenizer: PreTrainedTokenizerBase, template: str | None, **options: Any
) -> Prompt:
    """Without a template, the contents are joined by newlines.

    A template that writes tags itself gets each dict as it is. All other content is made a string first.
    """
    prompt = Prompt()
    plain: TemplateInput = []
    has_dicts = any(isinstance(message["content"], Mapping) for message in messages)
    writes_tags = template is not None and has_dicts and _writes_tags(tokenizer, template)
    for message in messages:
        content, text = message["content"], _flattened(message["content"], prompt)
        as_dict = _without_media(content) if writes_tags and isinstance(content, Mapping) else None
        plain.append({**message, "content": text if as_dict is None else as_dict})
    if template is None:
        prompt.text = "\n".join(message["content"] for message in plain)
        return prompt
    try:
        prompt.text = str(tokenizer.apply_chat_template(plain, chat_template=template, tokenize=False, **options))
    except TemplateError as error:
        raise InputError(f"The chat template refuses this conversation: {error}") from error
    return prompt


def image_sources(messages: Sequence[MessageDict]) -> list[ImageSource]:
    parts = (part for message in messages for part in _parts(message["content"]))
    return [source for kind, source in parts if kind == "image" and source is not None]


def _flattened(content: object, prompt: Prompt) -> str:
    """The content as text with tags. Its media are added to `prompt`."""
    text = ""
    for kind, value in _parts(content):
        if kind == "image":
            prompt.images.append(value)
            text += f"{IMAGE_TAG}\n"
        elif kind == "audio":
            prompt.clips.append(value)
            text += f"Audio {len(prompt.clips)}: {AUDIO_TAG}\n"
        elif isinstance(value, str):
            text += value
        else:
            raise InputError(f"A message's text must be a string; got {value!r:.80}.")
    return text


def _parts(content: object) -> list[tuple[str, Any]]:
    if isinstance(content, str):
        return [("text", content)]
    if isinstance(content, Mapping) and content.keys() <= {"image", "audio", "text"}:
        images = [("image", image) for image in image_list(content.get("image"))]
        clips = [("audio", clip) for clip in clip_list(content.get("audio"))]
        return [*images, *clips, *([] if content.get("text") is None else [("text", content["text"])])]
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        return [*map(_typed_part, content)]
    raise InputError(
        "A message's content is a string, a dict with any of text, image and audio, or a list of typed parts; "
        f"got {content!r:.80}."
    )


def _typed_part(part: Mapping[str, object]) -> tuple[str, object]:
    """The part's kind and value. The value is None for a placeholder without a source."""
    if (kind := str(part.get("type"))) not in TYPES:
        raise InputError(f"A part's type must be text, image or audio; got {part.get('type')!r}.")
    value = next((part[key] for key in (kind, "path", "url", "base64") if part.get(key) is not None), None)
    return TYPES[kind], value.get("url") if kind.endswith("_url") and isinstance(value, Mapping) else value


def _without_media(content: Mapping[str, object]) -> dict[str, object]:
    """Replace each image and clip by its kind's name, so that the template never sees the data."""
    result = {} if content.get("text") is None else {"text": content["text"]}
    for kind, listed in (("image", image_list), ("audio", clip_list)):
        if count := len(listed(content.get(kind))):
            result[kind] = kind if count == 1 else [kind] * count
    return result


def _writes_tags(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    probe: TemplateInput = [{"role": "user", "content": {"text": "?", "image": "image"}}]
    try:
        return IMAGE_TAG in tokenizer.apply_chat_template(probe, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):
        return False
