"""Finding, in text that a person typed, the tokens that would steer the model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import ProcessorMixin

TAG = re.compile(r"<.+>|\[.+\]")


def tokenizer_of(processor: Any) -> Any:
    """A text model's tokenizer stands in for a processor."""
    return getattr(processor, "tokenizer", processor)


def control_tokens(processor: Any) -> dict[str, str]:
    """Each one's spelling, and what it is. Checkpoints do not mark all as special, so an added tag counts too."""
    added = tokenizer_of(processor).added_tokens_decoder.values()
    tokens = [token.content for token in added if token.special or TAG.fullmatch(token.content)]
    marks = {
        str(mark): f"the model's own mark for {article} {kind}"
        for article, kind in (("an", "image"), ("a", "video"), ("an", "audio"))
        if (mark := getattr(processor, f"{kind}_token", None))
    }
    return marks | {
        token: "one of the model's special tokens" for token in tokens if token.strip() and token not in marks
    }


def require_valid_text(text: str, name: str) -> None:
    """Bytes of another encoding reach Python as lone surrogates, on which tokenizers crash."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start + 1} of the {name} is not valid text. Write it in UTF-8.") from error


def require_plain_text(processor: Any, question: str, name: str = "question", allowed: Sequence[str] = ()) -> None:
    require_valid_text(question, name)
    for token in allowed:
        question = question.replace(token, " ")
    tokenizer = tokenizer_of(processor)
    # A tokenizer that normalises text can make a special token of another spelling, such as <IMAGE>.
    made = set(tokenizer.tokenize(question)) - {tokenizer.unk_token}
    for token, meaning in control_tokens(processor).items():
        if token in question or token in made:
            raise ValueError(f"The {name} contains {token}, {meaning}. Remove it.")


def require_plain_messages(processor: ProcessorMixin, conversations: object, allowed: Sequence[str]) -> None:
    """For one conversation or a list of them. An answer may hold added tags that are not special, as for tools."""
    for place, message in enumerate(conversations if isinstance(conversations, list | tuple) else ()):
        if not isinstance(message, Mapping):
            require_plain_messages(processor, message, allowed)
            continue
        added = processor.tokenizer.added_tokens_decoder.values() if message.get("role") == "assistant" else ()
        tags = [token.content for token in added if not token.special and TAG.fullmatch(token.content)]
        require_plain_text(processor, _typed_text(message.get("role")), f"role of message {place}")
        require_plain_text(
            processor, _typed_text(message.get("content")), f"text of message {place}", [*allowed, *tags]
        )


def _typed_text(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(map(_typed_text, content))
    if isinstance(content, Mapping):
        return _typed_text(content.get("text"))
    return content if isinstance(content, str) else ""


def without_control_tokens(processor: Any, answer: str) -> str:
    """A model can spell one out of ordinary pieces. Read again in a later turn, it would be the token itself."""
    tokens = control_tokens(processor)
    while found := next((token for token in tokens if token in answer), None):
        answer = answer.replace(found, " ")
    return answer
