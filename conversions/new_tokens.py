"""Embeddings for tokens that a model was not trained with."""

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
