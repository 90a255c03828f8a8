"""The config of a pruned Idefics3 or SmolVLM."""

from transformers import Idefics3Config, PreTrainedConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names, has_fields
from ..pruning.settings import Fields

MERGING = {"merge_tiles_below": 0.1, "keep_marks": True}
GRANITE_VOCABULARY = 100352


def has_256m_shape(config: PreTrainedConfig) -> bool:
    """That of SmolVLM-256M and SmolVLM2-256M, on which `MERGING` has been scored, and of granite-docling-258M."""
    has_tower = has_fields(config.vision_config, hidden_size=768, num_hidden_layers=12, image_size=512, patch_size=16)
    return has_tower and has_fields(config.text_config, hidden_size=576, num_hidden_layers=30)


def _is_granite(config: PreTrainedConfig) -> bool:
    return has_fields(config.text_config, vocab_size=GRANITE_VOCABULARY)


class LeanIdefics3Config(PrunedConfigMixin, Idefics3Config):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_idefics3"
    stock_model_type = "idefics3"
    modeling_module = "modeling_idefics3"
    tiled = True
    auto_models = auto_names("LeanIdefics3Model", "LeanIdefics3ForConditionalGeneration", "AutoModelForPreTraining")

    @property
    def keeps_score_in_int8(self) -> bool:
        return has_256m_shape(self)

    @property
    def auto_recipe(self) -> Fields | None:
        """granite-docling keeps the stock encoder, since plain `generate` can lose a page to any change in it."""
        if not has_256m_shape(self):
            return None
        return {"tower": None if _is_granite(self) else MERGING}
