"""Speculative decoding without a second model, after prompt lookup decoding (Saxena, 2023)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.generation import CandidateGenerator

LONGEST_MATCH = 8
DRAFTED = (0, 0, 2, 3, 4, 5, 7, 7, 11)  # tokens to propose after a match of each length
NO_TOKEN = -1


class NgramCandidateGenerator(CandidateGenerator):
    """Finds the answer's last tokens earlier in the answer or in `draft_ids`, and proposes what followed them there.

    Each proposed token costs some time to verify, so a longer match earns a longer proposal.
    """

    num_drafting_tokens = max(DRAFTED)

    def __init__(self, draft_ids: Sequence[int], prompt_length: int, max_length: int) -> None:
        self.draft_ids, self.prompt_length, self.max_length = draft_ids, prompt_length, max_length

    def get_candidates(self, input_ids: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        answer = input_ids[0, self.prompt_length :].tolist()
        proposed = continuation(answer, self.draft_ids)[: max(0, self.max_length - input_ids.shape[1] - 1)]
        return torch.cat([input_ids, input_ids.new_tensor([proposed])], dim=1), None

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None:
        """The strategy is fixed."""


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
