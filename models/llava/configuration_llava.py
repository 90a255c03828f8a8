"""The config of a pruned LLaVA-1.5."""

from typing import Any, ClassVar

from transformers import LlavaConfig

from ..common.configuration_pruned import FORMAT_VERSION, PrunedConfigMixin, auto_names
from ..llama.llama_relatives import DECODERS


class LeanLlavaConfig(PrunedConfigMixin, LlavaConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava"
    stock_model_type = "llava"
    modeling_module = "modeling_llava"
    language_models = tuple(DECODERS)
    auto_models: ClassVar[dict[str, str]] = auto_names(
        "LeanLlavaModel", "LeanLlavaForConditionalGeneration", "AutoModelForPreTraining"
    )

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
