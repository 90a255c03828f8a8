"""The config of a pruned Qwen3.5-MoE."""

from transformers import Qwen3_5MoeConfig

from ..common.configuration_pruned import auto_names
from ..qwen3_5.hybrid_config import HybridConfigMixin


class LeanQwen3_5MoeConfig(HybridConfigMixin, Qwen3_5MoeConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen3_5_moe"
    stock_model_type = "qwen3_5_moe"
    modeling_module = "modeling_qwen3_5_moe"
    language_models = ("qwen3_5_moe_text",)
    auto_models = auto_names("LeanQwen3_5MoeModel", "LeanQwen3_5MoeForConditionalGeneration")
