"""The families of models that generate. Registration, loading and the tests all read this one table."""

from typing import Any, NamedTuple

from transformers import Idefics3ForConditionalGeneration, LlavaForConditionalGeneration

from .chunked.configuration_chunked import BACKBONES
from .idefics3.modeling_idefics3 import LeanIdefics3ForConditionalGeneration, LeanIdefics3Model
from .llava.modeling_llava import LeanLlavaForConditionalGeneration, LeanLlavaModel
from .megrezo.megrezo_backbone import MegrezOModel
from .megrezo.modeling_megrezo import MegrezO
from .smallvlm.modeling_smallvlm import SmallVLMForConditionalGeneration, SmallVLMModel


class Family(NamedTuple):
    title: str
    model: Any
    backbone: Any
    stock_model: Any = None  # transformers' own class, if it has one

    @property
    def config(self) -> Any:
        return self.model.config_class

    @property
    def name(self) -> str:
        return self.config.stock_model_type


FAMILIES = (
    Family("LLaVA-1.5", LeanLlavaForConditionalGeneration, LeanLlavaModel, LlavaForConditionalGeneration),
    Family(
        "SmolVLM, Idefics3", LeanIdefics3ForConditionalGeneration, LeanIdefics3Model, Idefics3ForConditionalGeneration
    ),
    Family("SmallVLM", SmallVLMForConditionalGeneration, SmallVLMModel),
    Family("Megrez-O", MegrezO, MegrezOModel),
)


def find_family(model_type: str | None) -> Family:
    """The family of a stock or converted checkpoint."""
    for family in FAMILIES:
        if model_type in (family.name, family.config.model_type):
            return family
    supported = ", ".join(f"{family.name} ({family.title})" for family in FAMILIES)
    hint = " To make a retrieval model of it, run convert with --family chunked." * (model_type in BACKBONES)
    raise ValueError(
        f"Checkpoints of model_type {model_type!r} are not supported. Supported families: {supported}.{hint}"
    )
