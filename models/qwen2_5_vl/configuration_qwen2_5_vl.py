"""The config of a pruned Qwen2.5-VL."""

from typing import Any, ClassVar

from transformers import Qwen2_5_VLConfig

from ..common.configuration_pruned import FORMAT_VERSION, auto_names
from ..qwen_vl.qwen_config import QwenVLConfigMixin


class LeanQwen2_5_VLConfig(QwenVLConfigMixin, Qwen2_5_VLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_qwen2_5_vl"
    stock_model_type = "qwen2_5_vl"
    modeling_module = "modeling_qwen2_5_vl"
    language_models = ("qwen2_5_vl_text",)
    auto_models: ClassVar[dict[str, str]] = auto_names("LeanQwen2_5_VLModel", "LeanQwen2_5_VLForConditionalGeneration")

    pruning: Any = None
    leanvlm_format: int = FORMAT_VERSION
