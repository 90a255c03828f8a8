"""Visual-token pruning as ordinary transformers classes. Importing this registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from .conversions.loading import load
from .conversions.repository import convert
from .models.families import FAMILIES
from .models.idefics3.configuration_idefics3 import LeanIdefics3Config
from .models.idefics3.modeling_idefics3 import LeanIdefics3ForConditionalGeneration, LeanIdefics3Model
from .models.llama.decoder_layer import LeanLlamaDecoderLayer
from .models.llama.modeling_llama import LeanLlamaModel
from .models.llava.configuration_llava import LeanLlavaConfig
from .models.llava.modeling_llava import LeanLlavaForConditionalGeneration, LeanLlavaModel
from .models.pruning.report import RowReport, StageReport
from .models.pruning.settings import NoPruning, PruningSettings
from .models.pruning.sparsevlm import SparseVLM

__all__ = [
    "LeanIdefics3Config",
    "LeanIdefics3ForConditionalGeneration",
    "LeanIdefics3Model",
    "LeanLlamaDecoderLayer",
    "LeanLlamaModel",
    "LeanLlavaConfig",
    "LeanLlavaForConditionalGeneration",
    "LeanLlavaModel",
    "NoPruning",
    "PruningSettings",
    "RowReport",
    "SparseVLM",
    "StageReport",
    "convert",
    "load",
]

for _family in FAMILIES:
    AutoConfig.register(_family.config.model_type, _family.config, exist_ok=True)
    AutoModel.register(_family.config, _family.backbone, exist_ok=True)
    AutoModelForImageTextToText.register(_family.config, _family.model, exist_ok=True)
