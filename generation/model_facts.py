"""What decoding needs to know of a model: its special token ids and its context length."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self, TypeGuard

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..models.common.modeling_pruned import PrunedHead
from ..utils.checks import InputError
from .defaults import DEFAULT_NEW_TOKENS


class CausalLM(PreTrainedModel):
    """For annotations only: a model with the methods of `GenerationMixin`."""

    generate: Callable[..., Tensor]
    prepare_inputs_for_generation: Callable[..., dict[str, object]]
    _prefill: Callable[..., CausalLMOutputWithPast]
    _supports_default_dynamic_cache: Callable[[], bool]
    _update_model_kwargs_for_generation: Callable[..., dict[str, object]]


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    pad: int
    eos: tuple[int, ...]
    chats_get_bos: bool

    @classmethod
    def of(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, bos: int | None, pad: int | None, eos: object
    ) -> Self:
        """Those that are `None` come from the model. A tokenizer without BOS has a chat template that wants none."""
        size = vocabulary_size(model)
        for name, given in {"bos_token_id": bos, "pad_token_id": pad, "eos_token_id": eos}.items():
            if not all(isinstance(one, Integral) and 0 <= int(one) < size for one in as_ids(given)):
                raise InputError(f"{name} must be an id from 0 to {size - 1}; got {given!r}.")
        ends = as_ids(_configured(model, "eos_token_id") if eos is None else eos)
        ends = end_ids(ends, tokenizer) if ends and eos is None else ends
        pads = (pad, _configured(model, "pad_token_id"), tokenizer.pad_token_id, *ends, 0)
        return cls(
            bos=_configured(model, "bos_token_id") if bos is None else bos,
            pad=next(one for one in pads if one is not None and 0 <= one < size),
            eos=ends,
            chats_get_bos=bos is not None or tokenizer.bos_token_id is not None,
        )


def end_ids(configured: object, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """A chat model's turn ends with its tokenizer's end token, which some checkpoints' configs do not name."""
    return tuple(dict.fromkeys(as_ids(configured) + as_ids(tokenizer.eos_token_id)))


def as_ids(value: Any) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _configured(model: PreTrainedModel, name: str) -> int | None:
    sources = model.generation_config, model.config.get_text_config(), model.config
    return next((value for source in sources if (value := getattr(source, name, None)) is not None), None)


def is_causal_lm(model: PreTrainedModel) -> TypeGuard[CausalLM]:
    return not model.config.is_encoder_decoder and model.can_generate()


def is_lean(model: PreTrainedModel) -> TypeGuard[PrunedHead]:
    """Whether it is one of leanvlm's models. `isinstance` would miss a model that was loaded as remote code."""
    return hasattr(model.config, "pruning_settings")


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def room_after(model: PreTrainedModel, length: int) -> int | None:
    """How many tokens can be generated after `length` tokens. None if the context is unbounded."""
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if context is None or context < 0:
        return None
    if length > context:
        raise InputError(
            f"The longest variant has {length} tokens, and the model reads {context}. Give fewer words or images."
        )
    return context - length + 1


def new_tokens(model: PreTrainedModel, max_length: int | None, prompt_length: int) -> int:
    """In a generation config, `max_length` includes the prompt."""
    if max_length is not None:
        return max_length
    config = model.generation_config
    if config.max_new_tokens is not None:
        return config.max_new_tokens
    has_total = config.max_length is not None and config.max_length > prompt_length
    return config.max_length - prompt_length if has_total else DEFAULT_NEW_TOKENS
