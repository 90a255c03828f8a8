"""What a chat template is given beside the messages, and checking that it writes all of them."""

from collections.abc import Mapping
from functools import lru_cache
from inspect import signature
from itertools import groupby

from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import _get_template_variables

from leanvlm.processors.chat_inputs import dialogue_text
from leanvlm.processors.chat_message import Dialogue, Medium, Message
from leanvlm.utils.checks import InputError

from ..storage.files import Json
from .options import RequestOptions
from .thoughts import may_think

_variables = lru_cache(8)(_get_template_variables)


def variables_of(processor: ProcessorMixin) -> frozenset[str]:
    template = processor.chat_template
    return _variables(template.get("default") if isinstance(template, Mapping) else template)


def template_arguments(processor: ProcessorMixin, options: RequestOptions, knows_tools: bool) -> Json:
    """A variable that the template lacks may only be off. Any other name would be an option of the processor's."""
    known, given = variables_of(processor), dict(options.chat_template_kwargs or {})
    ours = {
        *signature(ProcessorMixin.apply_chat_template).parameters,
        "messages",
        *processor.tokenizer.special_tokens_map,
    }
    for name, value in given.items():
        if name in ours or (value and name not in known) or not isinstance(value, str | int | float | None):
            valid = ", ".join(sorted(known - ours - {"raise_exception", "strftime_now"})) or "none"
            raise InputError(
                f"This model's chat template cannot take {name!r:.80} as {value!r:.80}. A value is a text, a number or "
                f"a Boolean, and the variables are: {valid}."
            )
    if (effort := options.reasoning_effort) is not None:
        implied = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        if not known & implied.keys() and may_think(processor) == (effort == "none"):
            what = "cannot turn its thinking off" if effort == "none" else "does not think"
            raise InputError(f"This model's chat template {what}. Leave out reasoning_effort.")
        given = implied | given
    arguments = {name: value for name, value in given.items() if name in known}
    if knows_tools and options.tools and options.tool_choice != "none":
        arguments["tools"] = [{"type": "function", **tool} for tool in options.tools]
    if options.continue_final_message:
        arguments |= {"continue_final_message": True, "add_generation_prompt": False}
    return arguments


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
    return message._replace(parts=parts)


def _dropped(processor: ProcessorMixin, dialogue: Dialogue) -> set[int]:
    """The places of the messages that lose text. Each text is replaced by a mark, which must come through."""
    marked = [
        own._replace(parts=[f"text{place}x{n}mark" if isinstance(one, str) else one for n, one in enumerate(own.parts)])
        for place, own in enumerate(dialogue)
    ]
    text = dialogue_text(processor, marked)
    return {place for place, message in enumerate(marked) if not all(mark in text for mark in message.texts)}
