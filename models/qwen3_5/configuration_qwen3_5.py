"""The config of a pruned Qwen3.5."""

from transformers import Qwen3_5Config

from ..common.configuration_pruned import auto_names
from .hybrid_config import HybridConfigMixin


class LeanQwen3_5Config(HybridConfigMixin, Qwen3_5Config):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen3_5"
    stock_model_type = "qwen3_5"
    modeling_module = "modeling_qwen3_5"
    language_models = ("qwen3_5_text",)
    auto_models = auto_names("LeanQwen3_5Model", "LeanQwen3_5ForConditionalGeneration")
