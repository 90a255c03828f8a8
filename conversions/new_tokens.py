"""What a converted model needs for its new tokens: their embeddings, and stopping at them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

NEW_ROW_SPREAD = 0.1  # of the old rows' spread: enough to tell the new tokens apart, even in half precision


def with_new_rows(table: Tensor, new_ids: list[int]) -> Tensor:
    """A table that is long enough. The new rows lie near the mean, so that they hardly change what the model does."""
    if not new_ids:
        return table
    spread, mean = torch.std_mean(table[: min(new_ids)].float(), dim=0)
    noise = torch.randn(len(new_ids), len(mean), generator=torch.Generator().manual_seed(0))
    grown = pad(table, (0, 0, 0, max(0, max(new_ids) + 1 - len(table))))
    return grown.index_copy(0, torch.tensor(new_ids), (mean + NEW_ROW_SPREAD * spread * noise).to(table.dtype))


def set_ending(generation: Any, stop_ids: Sequence[int], pad_id: int) -> None:
    """Have a `GenerationConfig` stop at `stop_ids` as well as at its own, and pad with `pad_id`."""
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [token for token in dict.fromkeys([*stop_ids, *own]) if token is not None] or None
    generation.pad_token_id, generation._from_model_config = pad_id, False
