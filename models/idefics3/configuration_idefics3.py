"""The config of a pruned Idefics3 or SmolVLM."""

from transformers import Idefics3Config

from ..common.configuration_pruned import PrunedConfigMixin, auto_names


class LeanIdefics3Config(PrunedConfigMixin, Idefics3Config):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_idefics3"
    stock_model_type = "idefics3"
    modeling_module = "modeling_idefics3"
    tiled = True
    auto_models = auto_names("LeanIdefics3Model", "LeanIdefics3ForConditionalGeneration", "AutoModelForPreTraining")
