"""From media and questions to a model's inputs, through the checkpoint's own processor and chat template."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple
from unicodedata import normalize

from PIL.Image import Image

from .control_tokens import require_plain_text
from .image_limits import require_few_pixels
from .video_reading import Video


class Media(NamedTuple):
    images: Sequence[Image] = ()
    clips: Sequence[Any] = ()  # whatever `read_audio` takes: the processor reads them
    videos: Sequence[Video] = ()


class Dialogue(NamedTuple):
    """The media stand before the first question."""

    media: Media
    turns: Sequence[str]  # questions and answers in turn, from a question to a question


def chat_inputs(
    processor: Any, requests: Sequence[tuple[Sequence[Image], str]], clips: Sequence[Any] = (), allow_urls: bool = False
) -> Any:
    """One left-padded row for each pair of images and a question. Each row also gets all `clips`."""
    dialogues = [Dialogue(Media(images, clips), [question]) for images, question in requests]
    return dialogue_inputs(processor, dialogues, allow_urls=allow_urls)


def dialogue_inputs(processor: Any, dialogues: Sequence[Dialogue], **clip_options: Any) -> Any:
    """One left-padded row for each. `clip_options` go to the processor if there are clips."""
    if processor.chat_template is None:
        raise ValueError("The checkpoint's processor has no chat template. Add a chat_template.jinja to its folder.")
    options: dict[str, Any] = {"padding": "longest" if len(dialogues) > 1 else False, "padding_side": "left"}
    for media, turns in dialogues:
        require_few_pixels(media.images)
        if not (media.clips and turns == [""]):  # a clip may be the question
            check_question(processor, turns[-1])
        options |= clip_options if media.clips else {}
    if metadata := [dict(video.metadata) for media, _ in dialogues for video in media.videos]:
        options |= {"video_metadata": metadata, "do_sample_frames": False}
    return processor.apply_chat_template(
        [*map(_messages, dialogues)],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def _messages(dialogue: Dialogue) -> list[dict[str, Any]]:
    """An accent that is stored apart from its letter, as macOS may do, would give other tokens."""
    media, turns = dialogue
    sources = {"image": media.images, "video": [video.frames for video in media.videos], "audio": media.clips}
    contents: list[list[Any]] = [[{"type": "text", "text": normalize("NFC", text)}] for text in turns]
    contents[0][:0] = [{"type": kind, kind: source} for kind, own in sources.items() for source in own]
    return [{"role": role, "content": content} for role, content in zip(cycle(("user", "assistant")), contents)]


def check_question(processor: Any, question: str) -> None:
    if not question.strip():
        raise ValueError("The question is empty. Say what you want to know about the image.")
    require_plain_text(processor, question)
