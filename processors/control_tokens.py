"""Detecting special tokens in user text, where they would act as control tokens."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..utils.checks import InputError, require_valid_text

TAG = re.compile(r"<.+>|\[.+\]")
FRAMING = re.compile(r"image|img|vision|video|audio|slice|row_\d|end_?of|^</?s>$", re.IGNORECASE)  # by their names
THOUGHT_TAGS = ("<think>", "</think>")
TextProcessor = ProcessorMixin | PreTrainedTokenizerBase


def tokenizer_of(processor: TextProcessor) -> PreTrainedTokenizerBase:
    """The processor's tokenizer, or the argument itself if it is a tokenizer."""
    return processor if isinstance(processor, PreTrainedTokenizerBase) else processor.tokenizer


def control_tokens(processor: TextProcessor) -> dict[str, str]:
    """Token to description. Added tokens that look like tags count too: checkpoints do not flag all as special."""
    added = tokenizer_of(processor).added_tokens_decoder.values()
    tokens = [token.content for token in added if token.special or TAG.fullmatch(token.content)]
    placeholders = {
        str(token): f"the model's own mark for {article} {kind}"
        for article, kind in (("an", "image"), ("a", "video"), ("an", "audio"))
        if (token := getattr(processor, f"{kind}_token", None))
    }
    others = (token for token in tokens if token.strip() and token not in placeholders)
    return placeholders | dict.fromkeys(others, "one of the model's special tokens")


def forging_tokens(processor: ProcessorMixin) -> dict[str, str]:
    """The `control_tokens` that frame a turn or a medium. The others are the model's markup, such as `<think>`."""
    tokenizer, template = processor.tokenizer, str(processor.chat_template)
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    named = {str(token) for token in tokenizer.special_tokens_map.values()}
    named |= {str(getattr(processor, f"{kind}_token", None)) for kind in ("image", "video", "audio")}
    turn = answer_start = ""
    with suppress(TemplateError, ValueError):  # a template that takes no plain question is reported when it is used
        messages = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
        turn, answer_start = (
            str(processor.apply_chat_template(messages, add_generation_prompt=adds, tokenize=False))  # type: ignore[arg-type]
            for adds in (False, True)
        )

    def forges(token: str) -> bool:
        frames = turn + answer_start + template if token in special else turn
        return token in named or token in frames or bool(FRAMING.search(token))

    tokens = control_tokens(processor)
    return {token: meaning for token, meaning in tokens.items() if forges(token) and token not in THOUGHT_TAGS}


def reserved_tokens(processor: ProcessorMixin) -> dict[str, str]:
    """The `control_tokens` that only the template may write. A question may name the others, such as `<chart>`."""
    template, tokens = str(processor.chat_template), control_tokens(processor)
    written = {token: tokens[token] for token in tokens if token in template and token not in THOUGHT_TAGS}
    return forging_tokens(processor) | written


def require_plain_text(
    processor: TextProcessor, question: str, name: str = "question", allowed: Sequence[str] = ()
) -> None:
    require_valid_text(question, name)
    for token in allowed:
        question = question.replace(token, " ")
    require_absent(processor, control_tokens(processor), question, name)


def require_absent(processor: TextProcessor, tokens: Mapping[str, str], text: str, name: str) -> None:
    """`tokens` has a description of each."""
    require_valid_text(text, name)
    tokenizer = tokenizer_of(processor)
    # A tokenizer that normalises text can make a special token of another spelling, such as <IMAGE>.
    pieces = set(tokenizer.tokenize(text)) - {tokenizer.unk_token}
    for token, meaning in tokens.items():
        if token in text or token in pieces:
            raise InputError(f"The {name} contains {token}, {meaning}. Remove it.")


def require_plain_messages(processor: ProcessorMixin, conversations: object, allowed: Sequence[str]) -> None:
    """Check one conversation or a list. Assistant turns may hold non-special added tags, such as tool calls."""
    for index, message in enumerate(conversations if isinstance(conversations, list | tuple) else ()):
        if not isinstance(message, Mapping):
            require_plain_messages(processor, message, allowed)
            continue
        added = processor.tokenizer.added_tokens_decoder.values() if message.get("role") == "assistant" else ()
        tags = [token.content for token in added if not token.special and TAG.fullmatch(token.content)]
        require_plain_text(processor, _text_of(message.get("role")), f"role of message {index}")
        text = _text_of(message.get("content"))
        require_plain_text(processor, text, f"text of message {index}", [*allowed, *tags])


def _text_of(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(map(_text_of, content))
    if isinstance(content, Mapping):
        return _text_of(content.get("text"))
    return content if isinstance(content, str) else ""


def without_forging_tokens(processor: ProcessorMixin, answer: str) -> str:
    """A model's own answer, fit to stand in a later prompt."""
    tokens = forging_tokens(processor)
    while found := next((token for token in tokens if token in answer), None):
        answer = answer.replace(found, " ")
    return answer
