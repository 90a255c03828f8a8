"""What decoding must know of a model: its special ids and its lengths."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    pad: int
    eos: tuple[int, ...]
    chats_get_bos: bool

    @classmethod
    def of(cls, model: Any, tokenizer: Any, bos: int | None, pad: int | None, eos: Any) -> "SpecialIds":
        """Those that are `None` come from the model. A tokenizer without BOS has a chat template that wants none."""
        size = vocabulary_size(model)
        for name, given in {"bos_token_id": bos, "pad_token_id": pad, "eos_token_id": eos}.items():
            if not all(isinstance(one, Integral) and 0 <= int(one) < size for one in as_ids(given)):
                raise ValueError(f"{name} must be an id from 0 to {size - 1}; got {given!r}.")
        ends = as_ids(_own(model, "eos_token_id") if eos is None else eos)
        pads = (pad, _own(model, "pad_token_id"), tokenizer.pad_token_id, *ends, 0)
        return cls(
            bos=_own(model, "bos_token_id") if bos is None else bos,
            pad=next(one for one in pads if one is not None and 0 <= one < size),
            eos=ends,
            chats_get_bos=bos is not None or tokenizer.bos_token_id is not None,
        )


def as_ids(value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _own(model: Any, name: str) -> Any:
    sources = model.generation_config, model.config.get_text_config(), model.config
    return next((value for source in sources if (value := getattr(source, name, None)) is not None), None)


def is_lean(model: Any) -> bool:
    """Whether it is one of ours. Loaded as remote code, it has classes of its own."""
    return hasattr(model.config, "pruning_settings")


def vocabulary_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def room_after(model: Any, length: int) -> int | None:
    """How many tokens the model can choose after reading `length`. None if its context has no end."""
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if context is None or context < 0:
        return None
    if length > context:
        raise ValueError(
            f"The longest variant has {length} tokens, and the model reads {context}. Give fewer words or images."
        )
    return context - length + 1


def new_tokens(model: Any, max_length: int | None, prompt_length: int) -> int:
    """In a generation config, `max_length` includes the prompt."""
    if max_length is not None:
        return max_length
    config = model.generation_config
    if config.max_new_tokens is not None:
        return config.max_new_tokens
    has_total = config.max_length is not None and config.max_length > prompt_length
    return config.max_length - prompt_length if has_total else DEFAULT_NEW_TOKENS
