"""The config of a pruned Qwen3-VL."""

from transformers import Qwen3VLConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanQwen3VLConfig(PrunedConfigMixin, Qwen3VLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen3_vl"
    stock_model_type = "qwen3_vl"
    modeling_module = "modeling_qwen3_vl"
    supports_video = uses_mrope = True
    language_models = ("qwen3_vl_text",)
    auto_models = auto_names("LeanQwen3VLModel", "LeanQwen3VLForConditionalGeneration")
