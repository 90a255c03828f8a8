"""A conversation about the same media. The tower runs once, and the language model prunes anew for each question."""

from typing import Any

import torch

from ..hardware import to_model
from ..processors.chat_inputs import Dialogue, Media
from ..processors.control_tokens import without_control_tokens
from .answerer import Answerer, Reply


class Chat:
    """No key-value cache is kept: it would hold only the visual tokens that the first question chose.

    The tower's output is kept. Its savings depend on the pixels and the settings alone, so it serves every question.
    """

    def __init__(self, model: Any, answerer: Answerer, media: Media) -> None:
        self.model, self.answerer, self.media = model, answerer, media
        self.settings = model.config.pruning_settings()
        self.turns: list[str] = []
        self.encoded: dict[str, Any] | None = None

    @torch.no_grad()
    def ask(self, question: str, **options: Any) -> Reply:
        """A question that is refused leaves the conversation as it was. `options` go to `generate`."""
        model, turns = self.model, [*self.turns, question]
        batch = to_model(self.answerer.inputs([Dialogue(self.media, turns)]), model)
        inputs, media = model.model.separate_media(batch)
        if self.encoded is None and any(self.media):
            self.encoded = model.model.encode_media(inputs, media, self.settings)
        encoded = {"mm_encoder_outputs": dict(self.encoded)} if self.encoded else {}
        (reply,) = self.answerer.replies(model, inputs | encoded, pruning=self.settings, **options)
        self.turns = [*turns, without_control_tokens(self.answerer.processor, reply.text)]
        return reply

    def forget(self) -> None:
        """Start a new conversation about the same media."""
        self.turns = []
