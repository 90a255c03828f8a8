"""The config of SmallVLM."""

from copy import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from ...utils.checks import InputError
from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..vision.tower_settings import PATCH_FIELDS

TOWER_TYPE = "siglip2_vision_model"


class SmallVLMConfig(PrunedConfigMixin, PreTrainedConfig):
    """A SigLIP2 NaFlex vision encoder, a projector of two layers and a Llama.

    Args:
        vision_config: A `Siglip2VisionConfig` or a dict of its fields. Its pooling head is left out.
        text_config: A `LlamaConfig` or a dict of its fields.
        image_token_id: The processor's `image_token_id`.
        tie_word_embeddings: By default as in `text_config`.
        pruning: Settings or a dict of their fields. By default `auto`.
    """

    model_type = stock_model_type = "smallvlm"  # transformers has no such model
    modeling_module = "modeling_smallvlm"
    auto_models = auto_names("SmallVLMModel", "SmallVLMForConditionalGeneration")
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(config_class=AutoConfig, model_type=TOWER_TYPE),
        "text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama"),
    }

    vision_config: Any = None
    text_config: Any = None
    image_token_id: int | None = None
    projector_hidden_act: str = "gelu"
    tie_word_embeddings: bool | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.vision_config.model_type != TOWER_TYPE:
            raise InputError(f"SmallVLM needs a Siglip2VisionConfig; got a {self.vision_config.model_type!r} config.")
        if self.vision_config.vision_use_head:
            self.vision_config = copy(self.vision_config)
            self.vision_config.vision_use_head = False
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = self.text_config.tie_word_embeddings

    @property
    def tower_fields(self) -> tuple[str, ...]:
        return PATCH_FIELDS
