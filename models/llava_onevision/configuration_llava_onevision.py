"""The config of a pruned LLaVA-OneVision."""

from transformers import LlavaOnevisionConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..decoder.modeling_llama import DECODERS
from ..vision.group_layers import has_group_layers
from ..vision.tower_settings import ANYRES_FIELDS


class LeanLlavaOnevisionConfig(PrunedConfigMixin, LlavaOnevisionConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava_onevision"
    stock_model_type = "llava_onevision"
    modeling_module = "modeling_llava_onevision"
    language_models = tuple(DECODERS)
    supports_video = True
    auto_models = auto_names(
        "LeanLlavaOnevisionModel", "LeanLlavaOnevisionForConditionalGeneration", "AutoModelForPreTraining"
    )

    @property
    def tower_fields(self) -> tuple[str, ...]:
        return (*ANYRES_FIELDS, "reuse_below") if has_group_layers(self.vision_config) else ()
