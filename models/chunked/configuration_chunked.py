"""The config of the chunked-image retrieval model."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from ...utils.checks import InputError
from ..common.configuration_pruned import PrunedConfigMixin
from ..pruning.methods import Pruning, read_settings
from ..pruning.settings import PruningSettings
from ..vision.tower_settings import PIXELPRUNE_FIELDS, FamilyTraits

BACKBONES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
WITHOUT_QUESTION = ("none", "divprune", "visionzip", "random", "pixelprune")


class ChunkedImageConfig(PrunedConfigMixin, PreTrainedConfig):
    """A Qwen-VL backbone and a projection.

    Args:
        text_config: The backbone's, or a dict of its fields with `model_type`. With `is_causal=False`, each band sees
            the whole page.
        vision_config: The same for its vision encoder.
        embedding_dim: By default the language model's width.
        pruning: Settings or a dict of their fields. By default none; a budget without a method means DivPrune.
    """

    model_type = stock_model_type = "chunked_image"
    modeling_module = "modeling_chunked"
    supports_skip_blank = True
    packages = ("einops",)
    auto_models = {"AutoModel": "ChunkedImageModel"}
    sub_configs_defaults = {
        "text_config": SubConfigSpec(config_class=AutoConfig, model_type="qwen3_5_text"),
        "vision_config": SubConfigSpec(config_class=AutoConfig, model_type="qwen3_5_vision"),
    }

    text_config: Any = None
    vision_config: Any = None
    image_token_id: int = 248056
    embedding_dim: int | None = None

    def check_language_model(self) -> None:
        if self.backbone_type not in BACKBONES or self.vision_config.model_type != f"{self.backbone_type}_vision":
            raise InputError(
                f"The language model and the tower must both be of one of {', '.join(BACKBONES)}; "
                f"got {self.text_config.model_type!r} and {self.vision_config.model_type!r}."
            )

    @property
    def tower_fields(self) -> tuple[str, ...]:
        return PIXELPRUNE_FIELDS

    @property
    def backbone_type(self) -> str:
        return self.text_config.model_type.removesuffix("_text")

    @staticmethod
    def read_pruning(pruning: Pruning | None) -> PruningSettings:
        """No recipe has evidence on pages, so `auto` prunes only if it is given a budget, and then by DivPrune."""
        if pruning is None or (isinstance(pruning, Mapping) and "method" not in pruning):
            pruning = {"method": "divprune" if (pruning or {}).get("keep") is not None else "none", **(pruning or {})}
        settings = read_settings(pruning)
        settings = settings.with_flags_filled(refused=settings.published_flags)
        if getattr(settings, "as_published", False):
            raise InputError("On pages, VisionZip chooses band by band and merges by means. Leave out as_published.")
        if settings.method == "auto":
            names = "keep", "tower", "renumber_positions", "audio_keep", "skip_blank"
            if getattr(settings, "retained_tokens", None) or getattr(settings, "pruning_loc", None):
                raise InputError("For pages, method 'auto' has no stages. Give its budget as keep.")
            return ChunkedImageConfig.read_pruning({name: getattr(settings, name) for name in names})
        if settings.method not in WITHOUT_QUESTION:
            raise InputError(
                f"Method {settings.method!r} does not work on pages, which are indexed before any question is known. "
                f"Use one of: auto, {', '.join(WITHOUT_QUESTION)}."
            )
        if settings.renumber_positions or settings.audio_keep is not None:
            raise InputError("A page's tokens keep their positions and hold no audio. Leave out those settings.")
        return settings.for_family(FamilyTraits("chunked_image", False, PIXELPRUNE_FIELDS))
