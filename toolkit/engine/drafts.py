"""Speculative decoding without a second model, after prompt lookup decoding (Saxena, 2023).

The answer's last tokens are looked up earlier in the answer or in the request's draft, and what followed them there is
proposed. Each proposed token costs some time to verify, so a longer match earns a longer proposal.
"""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.decoder.pruning_decoder import linear_layers
from leanvlm.models.kernels.int8 import is_int8
from leanvlm.models.pruning.settings import PruningSettings

from ..runtime.hardware import device_of
from .decoders import Decoder
from .exact_decoder import ExactDecoder

LONG_ANSWER = 64  # the least `max_new_tokens` at which an answer is likely to repeat itself
DRAFT_CHARACTERS = 100_000  # more are not searched
LONGEST_MATCH = 8
DRAFTED = (0, 0, 2, 3, 4, 5, 7, 7, 11)  # tokens to propose after a match of each length
NO_TOKEN = -1


def draft_ids(
    model: PrunedHead,
    decoder: Decoder,
    tokenizer: PreTrainedTokenizerBase,
    settings: PruningSettings,
    draft: str | None,
    limit: int,
) -> list[int] | None:
    """The tokens to look in beside the answer's own. None if the request gets no drafts.

    Unasked, only a CPU drafts, since an accelerator has its static cache, and the stock model's steps stay as they are.
    """
    if linear_layers(model.config):  # their state cannot forget a rejected draft
        return None
    if model.config.text_config._attn_implementation not in ("sdpa", "eager"):  # rows need a mask for each token
        return None
    if draft is not None:
        text = " " + " ".join(draft[:DRAFT_CHARACTERS].split())  # an answer does not break its lines as a page does
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return [token for token in ids if token < model.config.text_config.vocab_size]
    is_stock = not (settings.prunes or is_int8(model) or isinstance(decoder, ExactDecoder))
    return [] if limit >= LONG_ANSWER and device_of(model).type == "cpu" and not is_stock else None


def continuation(answer: Sequence[int], draft_ids: Sequence[int]) -> list[int]:
    """What follows the longest match of the answer's end. Of equally long ones, the last counts."""
    tokens = np.array([*[NO_TOKEN] * LONGEST_MATCH, *draft_ids, NO_TOKEN, *answer])
    ends, length = np.arange(LONGEST_MATCH, len(tokens) - 1), 0
    for token in reversed(answer[-LONGEST_MATCH:]):
        if not len(longer := ends[tokens[ends - length] == token]):
            break
        ends, length = longer, length + 1
    following = tokens[ends[-1] + 1 :][: DRAFTED[length]].tolist() if length else []
    return following[: following.index(NO_TOKEN)] if NO_TOKEN in following else following
