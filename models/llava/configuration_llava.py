"""The config of a pruned LLaVA-1.5."""

from transformers import LlavaConfig

from ..common.configuration_pruned import PrunedConfigMixin, auto_names, has_fields
from ..decoder.modeling_llama import DECODERS
from ..pruning.settings import Fields

VOCABULARIES = (32000, 32002, 32064)  # Vicuna's; with the image and padding tokens; and rounded up


class LeanLlavaConfig(PrunedConfigMixin, LlavaConfig):
    """The stock config and `pruning`, which takes settings or a dict of their fields and holds the dict."""

    model_type = "lean_llava"
    stock_model_type = "llava"
    modeling_module = "modeling_llava"
    language_models = tuple(DECODERS)
    auto_models = auto_names("LeanLlavaModel", "LeanLlavaForConditionalGeneration", "AutoModelForPreTraining")

    @property
    def auto_recipe(self) -> Fields | None:
        """What SparseVLM's paper scores, on LLaVA-1.5-7B. Pixtral and many others have this `model_type` too."""
        is_scored = (
            has_fields(self.vision_config, model_type="clip_vision_model", hidden_size=1024, image_size=336)
            and has_fields(self.text_config, model_type="llama", hidden_size=4096, num_hidden_layers=32)
            and any(has_fields(self.text_config, vocab_size=size) for size in VOCABULARIES)
        )
        return {"retained_tokens": 192, "renumber_positions": True} if is_scored else None
