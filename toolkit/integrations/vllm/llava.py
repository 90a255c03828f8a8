"""LLaVA-1.5 in vLLM. VisionZip or DivPrune chooses among each image's tokens, after the projector."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.models import llava
from vllm.multimodal import MULTIMODAL_REGISTRY

from leanvlm.models.common.short_prompt import shorten_images
from leanvlm.models.vision.attention_stats import OVERVIEW, ProjectorInputs, stats_of_heads
from leanvlm.utils.checks import InputError

from .common import PruningInfo, PruningModel


class Info(PruningInfo, llava.LlavaProcessingInfo):
    def get_num_image_tokens(self, **size: int) -> int:
        tokens, depth = super().get_num_image_tokens(**size), self.get_hf_config().text_config.num_hidden_layers
        plan = self.pruning.tokens.plan(tokens, depth) if self.pruning.tokens else ()
        return plan[-1].remaining if plan else tokens


@MULTIMODAL_REGISTRY.register_processor(
    llava.LlavaMultiModalProcessor, info=Info, dummy_inputs=llava.LlavaDummyInputsBuilder
)
class LeanLlavaForConditionalGeneration(PruningModel, llava.LlavaForConditionalGeneration):
    def check(self, vllm_config: Any) -> None:
        super().check(vllm_config)
        config = vllm_config.model_config.hf_config
        is_usual = isinstance(config.vision_feature_layer, int) and config.vision_feature_select_strategy == "default"
        if config.vision_config.model_type != "clip_vision_model" or not is_usual:
            raise InputError(
                "In vLLM, a LLaVA must take the patches of one layer of CLIP, as 1.5 does. Use leanvlm serve."
            )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """transformers 5 saves CLIP's tensors without the level that vLLM's module has."""
        flat = re.compile(r"vision_tower\.(?!vision_model\.)")
        return super().load_weights((flat.sub("vision_tower.vision_model.", name), one) for name, one in weights)

    def embed_multimodal(self, **inputs: Any) -> Sequence[Tensor]:
        if inputs.get("pixel_values") is None or self.pruning.tokens is None:
            return super().embed_multimodal(**inputs)
        tower, project = self.vision_tower.vision_model, self.multi_modal_projector
        states = before_last = tower.pre_layrnorm(tower.embeddings(inputs["pixel_values"]))
        for layer in tower.encoder.layers:  # vLLM builds none after the one that makes the features
            before_last, states = states, layer(states)
        stats = packed = None
        if self.pruning.encoder.attention_stats:
            stats = _attention_stats(tower.encoder.layers[-1], before_last)[:, 1:]
            packed = ProjectorInputs.packed(states, states.new_full(states.shape[:1], OVERVIEW))
        depth = self.config.text_config.num_hidden_layers
        return [*shorten_images(self.pruning, depth, project(states[:, 1:]), stats, packed, project)]


def _attention_stats(layer: Any, inputs: Tensor) -> Tensor:
    """They are means over the heads. Under tensor parallelism each rank has some, and all must choose alike."""
    attention = layer.self_attn
    projected = attention.qkv_proj(layer.layer_norm1(inputs))[0].float()
    queries, keys, _ = projected.unflatten(2, (3, -1, attention.head_dim)).permute(2, 0, 3, 1, 4)
    stats, ranks = stats_of_heads(queries[:, :, :1], keys), attention.num_heads // keys.shape[1]
    return stats if ranks == 1 else tensor_model_parallel_all_reduce(stats) / ranks
