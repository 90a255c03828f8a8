"""From media and questions to a model's inputs, through the checkpoint's own processor and chat template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unicodedata import normalize

from jinja2 import TemplateError
from PIL.Image import Image
from transformers import BatchFeature, ProcessorMixin

from ..utils.checks import InputError, as_input_error
from .chat_message import Dialogue, Medium, Message, sources_in
from .control_tokens import require_plain_text
from .media.image_limits import require_few_pixels
from .media.video_reading import Video

Template = Mapping[str, object]  # further arguments of the chat template
QWEN_FRAME_TOKENS = 768  # for a pair of frames, as in qwen-vl-utils


def chat_inputs(processor: ProcessorMixin, requests: Sequence[tuple[Sequence[Image], str]]) -> BatchFeature:
    """One left-padded row for each pair of images and a question."""
    dialogues = []
    for images, question in requests:
        check_question(processor, question)
        dialogues.append([Message("user", [*(Medium("image", image) for image in images), question])])
    return dialogue_inputs(processor, dialogues)


def dialogue_inputs(
    processor: ProcessorMixin, dialogues: Sequence[Dialogue], template: Template | None = None, **clip_options: object
) -> BatchFeature:
    """One left-padded row per dialogue, whose media are read. `clip_options` go to the processor if there is audio."""
    options: dict[str, object] = {"padding": "longest" if len(dialogues) > 1 else False, "padding_side": "left"}
    for dialogue in dialogues:
        require_few_pixels(sources_in(dialogue, "image"))
        options |= clip_options if sources_in(dialogue, "audio") else {}
    if metadata := [dict(video.metadata) for one in dialogues for video in sources_in(one, "video")]:
        options |= {"video_metadata": metadata, "do_sample_frames": False} | _frame_budget(processor)
    as_tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return _apply_template(processor, [*map(_as_dicts, dialogues)], template, **as_tensors, processor_kwargs=options)


def _frame_budget(processor: ProcessorMixin) -> dict[str, object]:
    """Qwen2-VL's checkpoints store only an image's limit, which is many times what their makers give a frame."""
    videos = getattr(processor, "video_processor", None)
    if videos is None or type(videos).__name__ != "Qwen2VLVideoProcessor":
        return {}
    least, most = videos.size["shortest_edge"], videos.size["longest_edge"]
    budget = QWEN_FRAME_TOKENS * (videos.patch_size * videos.merge_size) ** 2
    if most != processor.image_processor.size["longest_edge"] or most <= budget:
        return {}
    return {"videos_kwargs": {"size": {"shortest_edge": min(least, budget), "longest_edge": budget}}}


def dialogue_text(processor: ProcessorMixin, dialogue: Dialogue, template: Template | None = None) -> str:
    """The prompt, with one placeholder for each image."""
    return _apply_template(processor, _as_dicts(dialogue), template, tokenize=False)


def _apply_template(processor: ProcessorMixin, messages: object, template: Template | None, **options: object) -> Any:
    if processor.chat_template is None:
        raise InputError("The checkpoint's processor has no chat template. Add a chat_template.jinja to its folder.")
    apply_template: Callable[..., Any] = processor.apply_chat_template  # annotated upstream for text only
    with as_input_error("The model's processor or its chat template refuses this conversation", TemplateError):
        return apply_template(messages, **{"add_generation_prompt": True, **(template or {})}, **options)


def _as_dicts(dialogue: Dialogue) -> list[dict[str, object]]:
    return [{"role": one.role, "content": [*map(_as_dict, one.parts)], **_of_tools(one)} for one in dialogue]


def _of_tools(message: Message) -> dict[str, object]:
    return {name: value for name in ("tool_calls", "tool_call_id") if (value := getattr(message, name))}


def _as_dict(part: str | Medium) -> dict[str, object]:
    """Text is normalized to NFC: decomposed accents, as macOS may store them, would tokenize differently."""
    if isinstance(part, str):
        return {"type": "text", "text": normalize("NFC", part)}
    return {"type": part.kind, part.kind: part.source.frames if isinstance(part.source, Video) else part.source}


def check_question(processor: ProcessorMixin, question: str) -> None:
    if not question.strip():
        raise InputError("The question is empty. Say what you want to know about the image.")
    require_plain_text(processor, question)
