"""The config of a pruned LLaVA-1.5."""

from transformers import LlavaConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..llama.modeling_llama import DECODERS


class LeanLlavaConfig(PrunedConfigMixin, LlavaConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava"
    stock_model_type = "llava"
    modeling_module = "modeling_llava"
    language_models = tuple(DECODERS)
    auto_models = auto_names("LeanLlavaModel", "LeanLlavaForConditionalGeneration", "AutoModelForPreTraining")
