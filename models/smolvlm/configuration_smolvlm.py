"""The config of a pruned SmolVLM2."""

from typing import Any, ClassVar

from transformers import SmolVLMConfig

from ..common.configuration_pruned import FORMAT_VERSION, PrunedConfigMixin, auto_names


class LeanSmolVLMConfig(PrunedConfigMixin, SmolVLMConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_smolvlm"
    stock_model_type = "smolvlm"
    modeling_module = "modeling_smolvlm"
    tiled = True
    watches = True
    auto_models: ClassVar[dict[str, str]] = auto_names("LeanSmolVLMModel", "LeanSmolVLMForConditionalGeneration")

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
