"""Registering our classes with the Auto classes that a repository's `auto_map` names."""

import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoProcessor

from .models.chunked.configuration_chunked import ChunkedImageConfig
from .models.chunked.modeling_chunked import ChunkedImageModel
from .models.families import FAMILIES
from .models.megrezo.configuration_megrezo import MegrezOConfig
from .models.smallvlm.configuration_smallvlm import SmallVLMConfig
from .processors.image_processing_megrezo import MegrezOImageProcessor
from .processors.processing_chunked import ChunkedImageProcessor
from .processors.processing_megrezo import MegrezOProcessor
from .processors.processing_smallvlm import SmallVLMProcessor


def register_auto_classes() -> None:
    for model in (*(kind for family in FAMILIES for kind in (family.model, family.backbone)), ChunkedImageModel):
        config = model.config_class
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, name in config.auto_models.items():
            if name == model.__name__:
                getattr(transformers, auto).register(config, model, exist_ok=True)
    AutoProcessor.register(SmallVLMConfig, SmallVLMProcessor, exist_ok=True)
    AutoProcessor.register(MegrezOConfig, MegrezOProcessor, exist_ok=True)
    AutoProcessor.register(ChunkedImageConfig, ChunkedImageProcessor, exist_ok=True)
    AutoImageProcessor.register(MegrezOConfig, image_processor_classes={"pil": MegrezOImageProcessor}, exist_ok=True)
