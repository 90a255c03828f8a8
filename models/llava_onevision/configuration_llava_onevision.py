"""The config of a pruned LLaVA-OneVision."""

from typing import Any, ClassVar

from transformers import LlavaOnevisionConfig

from ..common.configuration_pruned import FORMAT_VERSION, PrunedConfigMixin, auto_names
from ..llama.llama_relatives import DECODERS


class LeanLlavaOnevisionConfig(PrunedConfigMixin, LlavaOnevisionConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava_onevision"
    stock_model_type = "llava_onevision"
    modeling_module = "modeling_llava_onevision"
    language_models = tuple(DECODERS)
    watches = True
    auto_models: ClassVar[dict[str, str]] = auto_names(
        "LeanLlavaOnevisionModel", "LeanLlavaOnevisionForConditionalGeneration", "AutoModelForPreTraining"
    )

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
