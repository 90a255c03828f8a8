"""Generating each variant's own reasoning, up to the marker that begins its answer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from ..models.batching import input_device
from ..utils.checks import InputError, require_count
from .model_facts import CausalLM, SpecialIds, as_ids, room_after
from .variant_rows import TokenizedVariant

END_OF_THOUGHT, FINAL_CHANNEL = "</think>", "<|channel|>final<|message|>"


class AnswerMarker(StoppingCriteria):
    """Stops at the marker. It matches decoded text, since a model may spell the marker with other tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, prompt_length: int) -> None:
        self.tokenizer, self.text, self.prompt_length = tokenizer, text, prompt_length

    def ends(self, thought: list[int]) -> bool:
        tail = thought[-len(self.text.encode()) :]
        return self.text in self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **kwargs: object) -> Tensor:
        thoughts = input_ids[:, self.prompt_length :].tolist()
        return torch.tensor([self.ends(thought) for thought in thoughts], device=input_ids.device)


def default_marker(tokenizer: PreTrainedTokenizerBase) -> str:
    return FINAL_CHANNEL if "<|channel|>" in tokenizer.get_added_vocab() else END_OF_THOUGHT


@dataclass(frozen=True)
class Thinker:
    model: CausalLM
    tokenizer: PreTrainedTokenizerBase
    special: SpecialIds
    use_cache: bool
    marker: str
    max_length: int

    def __post_init__(self) -> None:
        require_count("chat_mode_max_thought_length", self.max_length, least=0)
        if not isinstance(self.marker, str) or not self.marker_ids:
            raise InputError(f"chat_mode_answer_marker must be text, such as {END_OF_THOUGHT!r}; got {self.marker!r}.")

    @property
    def marker_ids(self) -> list[int]:
        return self.tokenizer.encode(self.marker, add_special_tokens=False)

    def think(self, row: TokenizedVariant, answer_length: int) -> TokenizedVariant:
        """Append reasoning that ends in the marker, leaving room in the context for the answer."""
        room = room_after(self.model, len(row.ids) + len(self.marker_ids))
        limit = self.max_length if room is None else min(self.max_length, max(room - answer_length, (room - 1) // 2))
        marker = AnswerMarker(self.tokenizer, self.marker, len(row.ids))
        thought = self._generate(row, limit, marker) if limit else []
        if marker.ends(thought):
            return row.followed_by(thought)
        if thought and thought[-1] in (*self.special.eos, *as_ids(self.model.generation_config.eos_token_id)):
            thought.pop()
        return row.followed_by(thought + self.marker_ids)

    def _generate(self, row: TokenizedVariant, limit: int, marker: AnswerMarker) -> list[int]:
        lists = {"input_ids": row.ids, "attention_mask": [1] * len(row.ids), **row.extras}
        device = input_device(self.model)
        inputs: dict[str, object] = {name: torch.tensor([own], device=device) for name, own in lists.items()}
        if row.pictures:
            inputs |= {"mm_encoder_outputs": {"image": row.encoded}, "pruning": row.settings}
        output = self.model.generate(
            **inputs,
            max_new_tokens=limit,
            stopping_criteria=StoppingCriteriaList([marker]),
            num_return_sequences=1,
            return_dict_in_generate=False,
            pad_token_id=self.special.pad,
            use_cache=self.use_cache,
        )
        return output[0, len(row.ids) :].tolist()
