"""The config of a pruned Qwen3-VL-MoE."""

from transformers import Qwen3VLMoeConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanQwen3VLMoeConfig(PrunedConfigMixin, Qwen3VLMoeConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen3_vl_moe"
    stock_model_type = "qwen3_vl_moe"
    modeling_module = "modeling_qwen3_vl_moe"
    supports_video = uses_mrope = True
    language_models = ("qwen3_vl_moe_text",)
    auto_models = auto_names("LeanQwen3VLMoeModel", "LeanQwen3VLMoeForConditionalGeneration")
