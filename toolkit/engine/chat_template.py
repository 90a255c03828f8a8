"""Checking that a chat template writes all of a conversation."""

from itertools import groupby

from transformers import ProcessorMixin

from leanvlm.processors.chat_inputs import dialogue_text
from leanvlm.processors.chat_message import Dialogue, Medium, Message
from leanvlm.utils.checks import InputError


def fully_written(processor: ProcessorMixin, dialogue: Dialogue) -> Dialogue:
    """Some chat templates write only a message's first text, so there its texts are joined. Others skip it whole."""
    if dropped := _dropped(processor, dialogue):
        dialogue = [_joined(message) if place in dropped else message for place, message in enumerate(dialogue)]
        dropped = _dropped(processor, dialogue)
    if dropped:
        role = dialogue[min(dropped)].role
        what = "the system prompt" if role == "system" else f"text of message {min(dropped) + 1}, the {role}'s"
        raise InputError(f"This model's chat template drops {what}. Put that text into the question.")
    return dialogue


def _joined(message: Message) -> Message:
    parts: list[str | Medium] = []
    for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
        own = [*run]
        parts += ["\n".join(map(str, own))] if is_text else own
    return Message(message.role, parts)


def _dropped(processor: ProcessorMixin, dialogue: Dialogue) -> set[int]:
    """The places of the messages that lose text. Each text is replaced by a mark, which must come through."""
    marked = [
        Message(role, [f"text{place}x{index}mark" if isinstance(one, str) else one for index, one in enumerate(parts)])
        for place, (role, parts) in enumerate(dialogue)
    ]
    text = dialogue_text(processor, marked)
    return {place for place, message in enumerate(marked) if not all(mark in text for mark in message.texts)}
