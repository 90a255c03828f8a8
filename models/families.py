"""The families of models that generate. Registration, loading and the tests all read this one table."""

from typing import NamedTuple

from transformers import PreTrainedModel

from ..utils.checks import InputError
from .common.configuration_pruned import PrunedConfigMixin
from .common.modeling_pruned import PrunedBackbone, PrunedHead
from .idefics3.modeling_idefics3 import LeanIdefics3ForConditionalGeneration, LeanIdefics3Model
from .internvl.modeling_internvl import LeanInternVLForConditionalGeneration, LeanInternVLModel
from .llava.modeling_llava import LeanLlavaForConditionalGeneration, LeanLlavaModel
from .llava_next.modeling_llava_next import LeanLlavaNextForConditionalGeneration, LeanLlavaNextModel
from .llava_onevision.modeling_llava_onevision import (
    LeanLlavaOnevisionForConditionalGeneration,
    LeanLlavaOnevisionModel,
)
from .megrezo.megrezo_backbone import MegrezOModel
from .megrezo.modeling_megrezo import MegrezO
from .qwen2_5_vl.modeling_qwen2_5_vl import LeanQwen2_5_VLForConditionalGeneration, LeanQwen2_5_VLModel
from .qwen2_vl.modeling_qwen2_vl import LeanQwen2VLForConditionalGeneration, LeanQwen2VLModel
from .qwen3_5.modeling_qwen3_5 import LeanQwen3_5ForConditionalGeneration, LeanQwen3_5Model
from .qwen3_5_moe.modeling_qwen3_5_moe import LeanQwen3_5MoeForConditionalGeneration, LeanQwen3_5MoeModel
from .qwen3_vl.modeling_qwen3_vl import LeanQwen3VLForConditionalGeneration, LeanQwen3VLModel
from .qwen3_vl_moe.modeling_qwen3_vl_moe import LeanQwen3VLMoeForConditionalGeneration, LeanQwen3VLMoeModel
from .smallvlm.modeling_smallvlm import SmallVLMForConditionalGeneration, SmallVLMModel
from .smolvlm.modeling_smolvlm import LeanSmolVLMForConditionalGeneration, LeanSmolVLMModel


class Family(NamedTuple):
    title: str
    model: type[PrunedHead]
    backbone: type[PrunedBackbone]

    @property
    def stock_model(self) -> type[PreTrainedModel] | None:
        """transformers' own class, if it has one."""
        return next((base for base in self.model.__bases__ if base.__module__.startswith("transformers.models")), None)

    @property
    def config(self) -> type[PrunedConfigMixin]:
        return self.model.config_class

    @property
    def name(self) -> str:
        return self.config.stock_model_type


FAMILIES = (
    Family("LLaVA-1.5", LeanLlavaForConditionalGeneration, LeanLlavaModel),
    Family("SmolVLM, Idefics3", LeanIdefics3ForConditionalGeneration, LeanIdefics3Model),
    Family("SmallVLM", SmallVLMForConditionalGeneration, SmallVLMModel),
    Family("Megrez-O", MegrezO, MegrezOModel),
    Family("LLaVA-NeXT", LeanLlavaNextForConditionalGeneration, LeanLlavaNextModel),
    Family("LLaVA-OneVision", LeanLlavaOnevisionForConditionalGeneration, LeanLlavaOnevisionModel),
    Family("SmolVLM2", LeanSmolVLMForConditionalGeneration, LeanSmolVLMModel),
    Family("Qwen2.5-VL", LeanQwen2_5_VLForConditionalGeneration, LeanQwen2_5_VLModel),
    Family("Qwen3-VL", LeanQwen3VLForConditionalGeneration, LeanQwen3VLModel),
    Family("Qwen2-VL", LeanQwen2VLForConditionalGeneration, LeanQwen2VLModel),
    Family("Qwen3-VL-MoE", LeanQwen3VLMoeForConditionalGeneration, LeanQwen3VLMoeModel),
    Family("Qwen3.5", LeanQwen3_5ForConditionalGeneration, LeanQwen3_5Model),
    Family("Qwen3.5-MoE", LeanQwen3_5MoeForConditionalGeneration, LeanQwen3_5MoeModel),
    Family("InternVL", LeanInternVLForConditionalGeneration, LeanInternVLModel),
)


def find_family(model_type: str | None) -> Family:
    """The family of a stock or converted checkpoint."""
    for family in FAMILIES:
        if model_type in (family.name, family.config.model_type):
            return family
    supported = ", ".join(f"{family.name} ({family.title})" for family in FAMILIES)
    raise InputError(f"Checkpoints of model_type {model_type!r} are not supported. Supported families: {supported}.")
