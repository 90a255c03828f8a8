"""The config of a pruned Qwen2.5-VL."""

from transformers import Qwen2_5_VLConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanQwen2_5_VLConfig(PrunedConfigMixin, Qwen2_5_VLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen2_5_vl"
    stock_model_type = "qwen2_5_vl"
    modeling_module = "modeling_qwen2_5_vl"
    supports_video = uses_mrope = True
    language_models = ("qwen2_5_vl_text",)
    auto_models = auto_names("LeanQwen2_5_VLModel", "LeanQwen2_5_VLForConditionalGeneration")
