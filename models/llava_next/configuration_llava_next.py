"""The config of a pruned LLaVA-NeXT."""

from transformers import LlavaNextConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..decoder.modeling_llama import DECODERS
from ..vision.group_layers import has_group_layers
from ..vision.tower_settings import ANYRES_FIELDS


class LeanLlavaNextConfig(PrunedConfigMixin, LlavaNextConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava_next"
    stock_model_type = "llava_next"
    modeling_module = "modeling_llava_next"
    language_models = tuple(DECODERS)
    auto_models = auto_names("LeanLlavaNextModel", "LeanLlavaNextForConditionalGeneration", "AutoModelForPreTraining")

    @property
    def tower_fields(self) -> tuple[str, ...]:
        return ANYRES_FIELDS if has_group_layers(self.vision_config) else ()
