"""A conversation about the same media, with a model that the caller holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import ProcessorMixin

from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.processors.chat_message import Dialogue, Medium, Message
from leanvlm.processors.control_tokens import without_forging_tokens
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits
from leanvlm.processors.media.video_reading import FRAMES

from .completions import Completion
from .engine import Engine
from .messages import require_words, with_question
from .options import split_options
from .preprocessing import Preprocessor
from .replies import Reply


@dataclass(frozen=True)
class Answerer(Preprocessor):
    """An engine without its model. `config` is the model's, and `frames` says how many to take of each video."""

    config: PrunedConfigMixin
    processor: ProcessorMixin
    max_new_tokens: int | None = None
    limits: Limits = DEFAULT_LIMITS
    frames: int = FRAMES
    allow_urls: bool = False


class Chat:
    """The engine's caches hold the media.

    Args:
        media: What stands before the first question in its message, as `answerer.read` gives it.
        opening: The messages before that one, such as a system prompt.
    """

    def __init__(
        self, model: PrunedHead, answerer: Answerer | Engine, media: Sequence[str | Medium], opening: Dialogue = ()
    ) -> None:
        shared = {
            name: getattr(answerer, name)
            for name in ("processor", "max_new_tokens", "limits", "allow_urls", "max_pixels")
        }
        shared["compile"] = getattr(answerer, "compile", None)
        self.engine, self.media, self.opening = Engine(model, **shared), media, opening
        self.turns: list[Message] = []

    def ask(self, question: str, **options: Any) -> Reply:
        """A question that is refused leaves the conversation as it was. `options` are those of `Engine.answer`."""
        own, options = split_options(options)
        return self.complete(question, Completion(own), **options)

    def complete(self, question: str, completion: Completion, **options: Any) -> Reply:
        turns = with_question(self.turns, () if self.turns else self.media, question)
        require_words(turns)
        (reply,) = self.engine.complete(
            [self.engine.checked([*self.opening, *turns], completion.options)], [completion], **options
        )
        self.turns = [*turns, Message("assistant", [without_forging_tokens(self.engine.processor, reply.text)])]
        return reply

    def forget(self) -> None:
        """Start a new conversation about the same media."""
        self.turns = []
