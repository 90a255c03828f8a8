"""From images and questions to a model's inputs, through the checkpoint's own processor and chat template."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image


def chat_inputs(processor: Any, requests: Sequence[tuple[Sequence[Image], str]]) -> Any:
    """One left-padded row for each pair of images and a question."""
    if processor.chat_template is None:
        raise ValueError("The checkpoint's processor has no chat template. Add a chat_template.jinja to its folder.")
    chats = []
    for images, question in requests:
        check_question(processor, question)
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        chats.append([{"role": "user", "content": content}])
    return processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": "longest" if len(chats) > 1 else False, "padding_side": "left"},
    )


def check_question(processor: Any, question: str) -> None:
    if not question.strip():
        raise ValueError("The question is empty. Say what you want to know about the image.")
    if processor.image_token in question:
        raise ValueError(
            f"The question contains {processor.image_token}, the model's own mark for an image. Remove it."
        )
