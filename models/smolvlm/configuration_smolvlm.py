"""The config of a pruned SmolVLM2."""

from transformers import SmolVLMConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanSmolVLMConfig(PrunedConfigMixin, SmolVLMConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_smolvlm"
    stock_model_type = "smolvlm"
    modeling_module = "modeling_smolvlm"
    tiled = True
    supports_video = True
    auto_models = auto_names("LeanSmolVLMModel", "LeanSmolVLMForConditionalGeneration")
