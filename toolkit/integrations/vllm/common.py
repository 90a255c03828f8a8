"""What our subclasses of vLLM's classes share."""

from functools import cached_property
from typing import Any

import numpy as np
import vllm
from PIL import Image

from leanvlm.models.pruning.settings import ResolvedPruning
from leanvlm.utils.checks import InputError
from leanvlm_vllm import require_fit

from .settings import followed_pruning


class PruningModel:
    """Goes before one of vLLM's models."""

    supports_mm_device_do_normalize = False  # the processor chooses by the values that the encoder gets
    supports_tower_connector_lora = False  # vLLM would size the adapters by the tokens that stay

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        self.check(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self.pruning = followed_pruning(vllm_config.model_config.hf_config)

    def check(self, vllm_config: Any) -> None:
        if vllm_config.compilation_config.cudagraph_mm_encoder:
            raise InputError(
                "vLLM's CUDA graphs of the encoder would bypass the pruning. Leave out cudagraph_mm_encoder."
            )
        if vllm_config.model_config.multimodal_config.video_pruning_rate:
            raise InputError(
                "vLLM's own pruning of video places all of an image's tokens. Leave out video_pruning_rate."
            )


class PruningInfo:
    """Goes before a model's `ProcessingInfo`. vLLM makes one before it reads any weights, so the refusals are here."""

    def __init__(self, ctx: Any) -> None:
        require_fit(vllm.__version__)
        super().__init__(ctx)  # type: ignore[call-arg]
        self.ctx = ctx
        _ = self.pruning

    @cached_property
    def pruning(self) -> ResolvedPruning:
        return followed_pruning(self.ctx.model_config.hf_config)


class NoisyImages:
    """Goes before a `DummyInputsBuilder`. vLLM sizes its memory by these images, so nothing of them may be saved."""

    def _get_dummy_images(self, **options: object) -> list[Image.Image]:
        plain, random = super()._get_dummy_images(**options), np.random.default_rng(0)  # type: ignore[misc]
        return [Image.fromarray(random.integers(0, 256, (one.height, one.width, 3), np.uint8)) for one in plain]
