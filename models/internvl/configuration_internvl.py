"""The config of a pruned InternVL."""

from transformers import InternVLConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..decoder.modeling_llama import DECODERS


class LeanInternVLConfig(PrunedConfigMixin, InternVLConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_internvl"
    stock_model_type = "internvl"
    modeling_module = "modeling_internvl"
    supports_video = True
    supports_token_maps = False  # its inputs do not say how the tiles lie
    language_models = tuple(DECODERS)
    auto_models = auto_names("LeanInternVLModel", "LeanInternVLForConditionalGeneration")
