"""The config of a pruned LLaVA-NeXT."""

from typing import Any, ClassVar

from transformers import LlavaNextConfig

from ..common.configuration_pruned import FORMAT_VERSION, PrunedConfigMixin, auto_names
from ..llama.llama_relatives import DECODERS


class LeanLlavaNextConfig(PrunedConfigMixin, LlavaNextConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava_next"
    stock_model_type = "llava_next"
    modeling_module = "modeling_llava_next"
    language_models = tuple(DECODERS)
    auto_models: ClassVar[dict[str, str]] = auto_names(
        "LeanLlavaNextModel", "LeanLlavaNextForConditionalGeneration", "AutoModelForPreTraining"
    )

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
