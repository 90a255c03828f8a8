"""A decoding step's attention on a CPU, where SDPA would read a key head once for each query head that shares it."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

STEP_WIDTH = 32  # the most tokens of a row, with its draft


def is_step(states: Tensor, mask: object) -> bool:
    """For (rows, width, hidden). Several tokens without a mask are a prompt."""
    return states.shape[1] == 1 or (mask is not None and states.shape[1] <= STEP_WIDTH)


def attend_by_key_head(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The queries that share a key head go through SDPA as one sequence. It gives (rows, width, heads, head_dim)."""
    (rows, heads, width, size), shared = queries.shape, keys.shape[1]
    if mask is not None and width > 1:
        mask = mask.repeat(1, 1, heads // shared, 1)
    mixed = scaled_dot_product_attention(queries.reshape(rows, shared, -1, size), keys, values, mask, scale=scale)
    return mixed.reshape(rows, heads, width, -1).transpose(1, 2)
