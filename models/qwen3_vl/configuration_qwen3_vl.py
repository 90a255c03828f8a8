"""The config of a pruned Qwen3-VL."""

from typing import Any, ClassVar

from transformers import Qwen3VLConfig

from ..common.configuration_pruned import FORMAT_VERSION, auto_names
from ..qwen_vl.qwen_config import QwenVLConfigMixin


class LeanQwen3VLConfig(QwenVLConfigMixin, Qwen3VLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen3_vl"
    stock_model_type = "qwen3_vl"
    modeling_module = "modeling_qwen3_vl"
    language_models = ("qwen3_vl_text",)
    auto_models: ClassVar[dict[str, str]] = auto_names("LeanQwen3VLModel", "LeanQwen3VLForConditionalGeneration")

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
