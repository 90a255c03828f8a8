"""Stands for the architectures that the plugin lacks, which vLLM would load and then fail on at the first request."""

from typing import Any

import vllm
from torch import Tensor, nn

from leanvlm.utils.checks import InputError
from leanvlm_vllm import FAMILIES, require_fit


class Unsupported(nn.Module):
    """vLLM takes a class for a model if it has these methods. None is ever called."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        require_fit(vllm.__version__)
        supported = ", ".join(family for family, (_, module) in FAMILIES.items() if module)
        raise InputError(
            f"leanvlm's plugin cannot prune a {vllm_config.model_config.hf_config.model_type} model, only these: "
            f"{supported}. Use leanvlm serve, or give vLLM the stock checkpoint."
        )

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    embed_input_ids = compute_logits = forward
