"""What a family's config gains: checked pruning settings, a format version, and the code to load it with."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ...utils.checks import InputError
from ...utils.flat_code import ShipsCode
from ...utils.migrations import FORMATS, upgraded
from ..pruning.methods import Pruning, read_settings
from ..pruning.settings import Fields, PruningSettings, ResolvedPruning
from ..vision.tower_settings import QWEN_FIELDS, TILE_FIELDS, FamilyTraits

NOT_LOGITS = ["cache", "past_key_values", "image_outputs", "video_outputs", "audio_outputs", "pruning"]


def auto_names(backbone: str, model: str, *further: str) -> dict[str, str]:
    """`auto_models` for a family that generates. `further` names other Auto classes that give the whole model."""
    autos = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", *further)
    return {"AutoModel": backbone, **dict.fromkeys(autos, model)}


def has_fields(config: object, **fields: object) -> bool:
    return all(getattr(config, name, None) == value for name, value in fields.items())


if TYPE_CHECKING:
    Config = PreTrainedConfig
else:
    Config = object


@dataclass(init=False, repr=False, eq=False, kw_only=True)
class PruningFields:
    pruning: Pruning | None = None  # takes settings or a dict of their fields, and holds the dict. None is `auto`
    leanvlm_format: int = FORMATS["config"]


class PrunedConfigMixin(PruningFields, ShipsCode, Config):
    """Goes before the stock config among the bases. Its class attributes declare what the family supports."""

    stock_model_type: ClassVar[str]
    modeling_module: ClassVar[str]  # beside the config's own module
    auto_models: ClassVar[dict[str, str]]  # Auto class name -> our class name
    tiled: ClassVar[bool] = False  # whether it cuts images into tiles as SmolVLM does
    supports_audio: ClassVar[bool] = False
    supports_video: ClassVar[bool] = False
    supports_skip_blank: ClassVar[bool] = False
    supports_token_maps: ClassVar[bool] = True  # whether a token shows one place in its image
    uses_mrope: ClassVar[bool] = False  # whether positions have three axes
    language_models: ClassVar[tuple[str, ...]] = ("llama",)  # the `model_type`s that `text_config` may have
    packages: ClassVar[tuple[str, ...]] = ()  # what its shipped code needs beside torch, Pillow and transformers
    keys_to_ignore_at_inference = NOT_LOGITS  # so that `Trainer` gathers the logits alone

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
        super().__post_init__(**kwargs)
        self.check_language_model()

    def check_language_model(self) -> None:
        if not isinstance(self.text_config, tuple(CONFIG_MAPPING[name] for name in self.language_models)):
            raise InputError(
                f"This {self.stock_model_type} checkpoint has a {self.text_config.model_type!r} language model. "
                f"Supported language models: {', '.join(self.language_models)}."
            )
        if self.uses_mrope and "sliding_attention" in (getattr(self.text_config, "layer_types", None) or ()):
            raise InputError("A Qwen-VL with sliding-window layers is not supported. Set use_sliding_window to false.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pruning":
            value = self.read_pruning({"method": "auto"} if value is None else value).to_dict()
        super().__setattr__(name, value)

    read_pruning = staticmethod(read_settings)

    @property
    def tower_fields(self) -> tuple[str, ...]:
        """Those of `TowerSettings` that its vision encoder follows."""
        return TILE_FIELDS if self.tiled else QWEN_FIELDS if self.uses_mrope else ()

    @property
    def keeps_score_in_int8(self) -> bool:
        """Whether that has been shown for the checkpoint."""
        return False

    @property
    def auto_recipe(self) -> Fields | None:
        """The fields of `Auto`, if they have been shown to keep the score of a checkpoint with this architecture."""
        return None

    @property
    def traits(self) -> FamilyTraits:
        return FamilyTraits(self.stock_model_type, self.tiled, self.tower_fields, self.auto_recipe)

    def resolve_pruning(self, override: Pruning | None = None) -> ResolvedPruning:
        """The settings in force, fitted to this model and checked. `override` replaces the stored ones whole."""
        if isinstance(override, ResolvedPruning):
            return override
        settings = self.read_pruning(self.pruning if override is None else override).for_family(self.traits)
        if settings.skip_blank and not self.supports_skip_blank:
            raise InputError("skip_blank is for the retrieval model. Answers suffer from it, so leave it out.")
        if settings.audio_keep is not None and not self.supports_audio:
            raise InputError(f"A {self.stock_model_type} model takes no audio. Leave out audio_keep.")
        if settings.renumber_positions and self.uses_mrope:
            raise InputError(
                "This model places tokens by time, row and column, which renumbering would erase. "
                "Leave out renumber_positions."
            )
        settings = settings.with_flags_filled(refused=["renumber_positions"] * self.uses_mrope)
        settings.check_heads(self.text_config.num_attention_heads)
        return ResolvedPruning.of(settings, self.text_config.num_hidden_layers)

    def pruning_settings(self, override: Pruning | None = None) -> PruningSettings:
        """`resolve_pruning`'s settings, in one piece."""
        return self.resolve_pruning(override).settings

    @classmethod
    def from_stock(cls, config: PreTrainedConfig) -> Self:
        """A copy of a stock config, with the default settings. One of ours is returned as it is."""
        if config.model_type == cls.model_type:
            return config  # type: ignore[return-value]  # remote code may hold a second copy of the class
        if config.model_type != cls.stock_model_type:
            raise InputError(f"This model needs a {cls.stock_model_type!r} config; got a {config.model_type!r} one.")
        return cls.from_dict(config.to_dict(), attn_implementation=config._attn_implementation)

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Read a stock config as one of ours."""
        values, unused = super().get_config_dict(*args, **kwargs)
        if values.get("model_type") == cls.stock_model_type:
            values["model_type"] = cls.model_type
        return values, unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        return super().from_dict(upgraded("config", config_dict, "This checkpoint", "leanvlm_format"), **kwargs)

    @classmethod
    def _family_class(cls) -> type:
        return next(kind for kind in cls.__mro__ if "modeling_module" in vars(kind))

    @property
    def code_module(self) -> str:
        return f"{self._family_class().__module__.rpartition('.')[0]}.{self.modeling_module}"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save with the model's code and an `auto_map`, so that the folder loads where leanvlm is not installed."""
        if self.read_pruning(self.pruning).method == "auto":  # so that a later default does not change the model
            self.pruning = self.pruning_settings()
        ours = self._family_class()
        module = ours.__module__.rpartition(".")[2]
        self.auto_map = {
            **(getattr(self, "auto_map", None) or {}),
            "AutoConfig": f"{module}.{ours.__name__}",
            **{auto: f"{self.modeling_module}.{name}" for auto, name in self.auto_models.items()},
        }
        self.save_code(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
