"""Registering our classes with transformers' Auto classes."""

import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoProcessor

from leanvlm.models.chunked.configuration_chunked import ChunkedImageConfig
from leanvlm.models.chunked.modeling_chunked import ChunkedImageModel
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.families import FAMILIES
from leanvlm.models.megrezo.configuration_megrezo import MegrezOConfig
from leanvlm.models.smallvlm.configuration_smallvlm import SmallVLMConfig
from leanvlm.processors.image_processing_megrezo import MegrezOImageProcessor
from leanvlm.processors.processing_chunked import ChunkedImageProcessor
from leanvlm.processors.processing_megrezo import MegrezOProcessor
from leanvlm.processors.processing_smallvlm import SmallVLMProcessor


def register_auto_classes() -> None:
    models: list[tuple[type[PrunedConfigMixin], type]] = [(ChunkedImageConfig, ChunkedImageModel)]
    models += [(family.config, model) for family in FAMILIES for model in (family.model, family.backbone)]
    for config, model in models:
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, name in config.auto_models.items():
            if name == model.__name__:
                getattr(transformers, auto).register(config, model, exist_ok=True)
    AutoProcessor.register(SmallVLMConfig, SmallVLMProcessor, exist_ok=True)
    AutoProcessor.register(MegrezOConfig, MegrezOProcessor, exist_ok=True)
    AutoProcessor.register(ChunkedImageConfig, ChunkedImageProcessor, exist_ok=True)
    AutoImageProcessor.register(MegrezOConfig, image_processor_classes={"pil": MegrezOImageProcessor}, exist_ok=True)
