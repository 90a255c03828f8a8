"""The config of a pruned LLaVA-1.5."""

from typing import Any, ClassVar

from transformers import LlavaConfig

from ..common.configuration_pruned import FORMAT_VERSION, PrunedConfigMixin
from ..llama.llama_relatives import DECODERS


class LeanLlavaConfig(PrunedConfigMixin, LlavaConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava"
    stock_model_type = "llava"
    modeling_module = "modeling_llava"
    language_models = tuple(DECODERS)
    auto_models: ClassVar[dict[str, str]] = {
        "AutoModel": "LeanLlavaModel",
        "AutoModelForImageTextToText": "LeanLlavaForConditionalGeneration",
    }

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
