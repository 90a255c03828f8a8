"""From images and questions to a model's inputs, through the checkpoint's own processor and chat template."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image


def chat_inputs(
    processor: Any, requests: Sequence[tuple[Sequence[Image], str]], clips: Sequence[Any] = (), allow_urls: bool = False
) -> Any:
    """One left-padded row for each pair of images and a question. Each row also gets all `clips`."""
    if processor.chat_template is None:
        raise ValueError("The checkpoint's processor has no chat template. Add a chat_template.jinja to its folder.")
    chats = []
    for images, question in requests:
        if question or not clips:  # a clip may be the question
            check_question(processor, question)
        content: list[dict[str, Any]] = [{"type": "image", "image": image} for image in images]
        content += [*({"type": "audio", "audio": clip} for clip in clips), {"type": "text", "text": question}]
        chats.append([{"role": "user", "content": content}])
    options = {"padding": "longest" if len(chats) > 1 else False, "padding_side": "left"}
    return processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options | ({"allow_urls": allow_urls} if clips else {}),
    )


def check_question(processor: Any, question: str) -> None:
    if not question.strip():
        raise ValueError("The question is empty. Say what you want to know about the image.")
    if processor.image_token in question:
        raise ValueError(
            f"The question contains {processor.image_token}, the model's own mark for an image. Remove it."
        )
