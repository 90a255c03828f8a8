"""The config of a pruned Qwen2-VL."""

from transformers import Qwen2VLConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanQwen2VLConfig(PrunedConfigMixin, Qwen2VLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen2_vl"
    stock_model_type = "qwen2_vl"
    modeling_module = "modeling_qwen2_vl"
    supports_video = uses_mrope = True
    language_models = ("qwen2_vl_text",)
    auto_models = auto_names("LeanQwen2VLModel", "LeanQwen2VLForConditionalGeneration")
