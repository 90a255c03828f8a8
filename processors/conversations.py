"""Conversations with images and audio: their forms, and the prompt that each becomes."""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from .audio_reading import is_array_clip
from .call_arguments import image_list, media_by_sample
from .image_reading import ImageSource

IMAGE_TAG, AUDIO_TAG = "(<image>./</image>)", "(<audio>./</audio>)"
CONTENT_KEYS = ("image", "audio", "text")  # in the order in which they are rendered
TYPES = {"text": "text", "image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|role_start|>{{ message['role'] }}<|role_end|>{{ message['content'] }}<|turn_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|role_start|>assistant<|role_end|>{% endif %}"
)


class ConvContent(UserDict[str, Any]):
    """A message's content, with any of `text`, `image` and `audio`."""


class Conversation(UserDict[str, Any]):
    """One message, with `role` and `content`."""


@dataclass
class Prompt:
    """One sample. Its text has a tag for each image and each clip."""

    text: str = ""
    images: list[Any] = field(default_factory=list)
    clips: list[Any] = field(default_factory=list)


def clip_list(audio: Any) -> list[Any]:
    if audio is None:
        return []
    return [*audio] if isinstance(audio, list | tuple) and not is_array_clip(audio) else [audio]


def text_prompts(text: Any) -> list[Prompt]:
    """Their media are still to be given: None stands for each."""
    texts = [*text] if isinstance(text, list | tuple) else [text]
    if not texts or not all(isinstance(one, str) for one in texts):
        raise ValueError(f"text must be a string or a list of strings; got {text!r:.80}.")
    return [Prompt(one, [None] * one.count(IMAGE_TAG), [None] * one.count(AUDIO_TAG)) for one in texts]


def with_media(prompts: list[Prompt], images: Any, audio: Any) -> list[Prompt]:
    """Put `images` and `audio` in the places that are still None."""
    filled = []
    for given, listed, kind, tag, places in (
        (images, image_list, "image", IMAGE_TAG, [prompt.images for prompt in prompts]),
        (audio, clip_list, "audio", AUDIO_TAG, [prompt.clips for prompt in prompts]),
    ):
        counts = [sum(source is None for source in own) for own in places]
        groups = map(iter, media_by_sample(given, counts, tag, listed, kind))
        pairs = zip(places, groups, strict=True)
        filled.append([[next(group) if source is None else source for source in own] for own, group in pairs])
    return [Prompt(prompt.text, *media) for prompt, *media in zip(prompts, *filled, strict=True)]


def as_batch(conversations: Any) -> tuple[list[Any], bool]:
    """A list of conversations, and whether it came as one."""
    if not isinstance(conversations, list | tuple) or not conversations:
        raise ValueError(
            "A conversation is a list of one or more messages, each with role and content; got "
            f"{conversations!r:.80}. Pass a plain prompt as text=."
        )
    is_batch = isinstance(conversations[0], list | tuple)
    batch = [*conversations] if is_batch else [conversations]
    for number, messages in enumerate(batch):
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"Conversation {number} must be a list of one or more messages; got {messages!r:.80}.")
        for place, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or "content" not in message:
                raise ValueError(
                    f"Message {place} of conversation {number} must be a dict with role and content; "
                    f"got {message!r:.80}."
                )
    return batch, is_batch


def render(messages: list[Any], tokenizer: Any, template: str | None, **options: Any) -> Prompt:
    """Without a template, the contents are joined by newlines.

    A template that writes tags itself gets each dict as it is. All other content is made a string first.
    """
    prompt, plain = Prompt(), []
    has_dicts = any(isinstance(message["content"], Mapping) for message in messages)
    writes_tags = template is not None and has_dicts and _writes_tags(tokenizer, template)
    for message in messages:
        content = _flattened(message["content"], prompt)
        if writes_tags and isinstance(message["content"], Mapping):
            content = _without_media(message["content"])
        plain.append({**message, "content": content})
    if template is None:
        prompt.text = "\n".join(message["content"] for message in plain)
        return prompt
    try:
        prompt.text = tokenizer.apply_chat_template(plain, chat_template=template, tokenize=False, **options)
    except TemplateError as error:
        raise ValueError(f"The chat template refuses this conversation: {error}") from error
    return prompt


def image_sources(messages: list[Mapping[str, object]]) -> list[ImageSource]:
    parts = (part for message in messages for part in _parts(message["content"]))
    return [source for kind, source in parts if kind == "image" and source is not None]


def _flattened(content: Any, prompt: Prompt) -> Any:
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
            raise ValueError(f"A message's text must be a string; got {value!r:.80}.")
    return text


def _parts(content: Any) -> list[tuple[str, Any]]:
    if isinstance(content, str):
        return [("text", content)]
    if isinstance(content, Mapping) and content.keys() <= {*CONTENT_KEYS}:
        texts = [] if content.get("text") is None else [content["text"]]
        values = image_list(content.get("image")), clip_list(content.get("audio")), texts
        return [(kind, value) for kind, own in zip(CONTENT_KEYS, values, strict=True) for value in own]
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        return [*map(_typed_part, content)]
    raise ValueError(
        "A message's content is a string, a dict with any of text, image and audio, or a list of typed parts; "
        f"got {content!r:.80}."
    )


def _typed_part(part: Mapping[str, Any]) -> tuple[str, Any]:
    """An image or a clip without a source is None: it only marks a place."""
    if (kind := str(part.get("type"))) not in TYPES:
        raise ValueError(f"A part's type must be text, image or audio; got {part.get('type')!r}.")
    value = next((part[key] for key in (kind, "path", "url", "base64") if part.get(key) is not None), None)
    return TYPES[kind], value.get("url") if kind.endswith("_url") and isinstance(value, Mapping) else value


def _without_media(content: Mapping[str, Any]) -> dict[str, Any]:
    """A name stands in for each image and clip, so that the template never meets their data."""
    result = {} if content.get("text") is None else {"text": content["text"]}
    for kind, listed in (("image", image_list), ("audio", clip_list)):
        if count := len(listed(content.get(kind))):
            result[kind] = kind if count == 1 else [kind] * count
    return result


def _writes_tags(tokenizer: Any, template: str) -> bool:
    probe = [{"role": "user", "content": {"text": "?", "image": "image"}}]
    try:
        return IMAGE_TAG in tokenizer.apply_chat_template(probe, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):
        return False
