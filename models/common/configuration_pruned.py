"""What a family's config gains: checked pruning settings, a format version, and the code to load it with."""

import os
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..pruning.methods import Pruning, read_settings
from ..pruning.settings import PruningSettings
from .flat_code import ShipsCode

FORMAT_VERSION = 1


def auto_names(backbone: str, model: str, *further: str) -> dict[str, str]:
    """`auto_models` for a family that generates. `further` names other Auto classes that give the whole model."""
    autos = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", *further)
    return {"AutoModel": backbone, **dict.fromkeys(autos, model)}


class PrunedConfigMixin(ShipsCode):
    """Goes before the stock config among the bases. The class declares the fields `pruning` and `leanvlm_format`."""

    model_type: ClassVar[str]
    stock_model_type: ClassVar[str]
    modeling_module: ClassVar[str]  # beside the config's own module
    auto_models: ClassVar[dict[str, str]]  # Auto class name -> our class name
    tiled: ClassVar[bool] = False  # whether the tower works on tiles of an image, and can save work on them
    hears: ClassVar[bool] = False  # whether the model takes audio
    watches: ClassVar[bool] = False  # whether it takes video
    language_models: ClassVar[tuple[str, ...]] = ("llama",)  # the `model_type`s that `text_config` may have
    packages: ClassVar[tuple[str, ...]] = ()  # what its shipped code needs beside torch, Pillow and transformers
    keys_to_ignore_at_inference: ClassVar[list[str]] = [  # so that `Trainer` gathers the logits alone
        "cache",
        "past_key_values",
        "image_outputs",
        "video_outputs",
        "audio_outputs",
        "pruning",
    ]

    pruning: Any
    leanvlm_format: int
    text_config: Any

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
        super().__post_init__(**kwargs)  # type: ignore[misc]
        self.check_language_model()

    def check_language_model(self) -> None:
        if not isinstance(self.text_config, tuple(CONFIG_MAPPING[name] for name in self.language_models)):
            raise ValueError(
                f"This {self.stock_model_type} checkpoint has a {self.text_config.model_type!r} language model. "
                f"Supported language models: {', '.join(self.language_models)}."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pruning":
            value = read_settings(value).to_dict()
        super().__setattr__(name, value)

    def pruning_settings(self, override: Pruning | None = None) -> PruningSettings:
        """The settings in force, fitted to this model and checked. `override` replaces the stored ones whole."""
        settings = read_settings(self.pruning if override is None else override).for_model(self.tiled)
        settings.check(self.text_config.num_hidden_layers)
        if settings.skip_blank:
            raise ValueError("skip_blank is for the retrieval model. Answers suffer from it, so leave it out.")
        if settings.audio_keep is not None and not self.hears:
            raise ValueError(f"A {self.stock_model_type} model takes no audio. Leave out audio_keep.")
        if (for_audio := settings.for_audio) is not None:
            try:
                for_audio.check(self.text_config.num_hidden_layers)
            except ValueError as error:
                raise ValueError(f"audio_{error}") from error
        return settings

    @classmethod
    def from_stock(cls, config: PreTrainedConfig) -> Any:
        """A copy of a stock config, with the default settings. One of ours is returned as it is."""
        if config.model_type == cls.model_type:
            return config
        if config.model_type != cls.stock_model_type:
            raise ValueError(f"This model needs a {cls.stock_model_type!r} config; got a {config.model_type!r} one.")
        return cls.from_dict(config.to_dict(), attn_implementation=config._attn_implementation)

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Read a stock config as one of ours."""
        values, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        if values.get("model_type") == cls.stock_model_type:
            values["model_type"] = cls.model_type
        return values, unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        version = config_dict.get("leanvlm_format", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint is in leanvlm format {version!r}, and this code reads format {FORMAT_VERSION}. "
                "Upgrade leanvlm."
            )
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    @classmethod
    def _family_class(cls) -> type:
        return next(kind for kind in cls.__mro__ if "modeling_module" in vars(kind))

    @property
    def code_module(self) -> str:
        return f"{self._family_class().__module__.rpartition('.')[0]}.{self.modeling_module}"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save with the model's code and an `auto_map`, so that the folder loads where leanvlm is not installed."""
        ours = self._family_class()
        module = ours.__module__.rpartition(".")[2]
        self.auto_map = {
            **(getattr(self, "auto_map", None) or {}),
            "AutoConfig": f"{module}.{ours.__name__}",
            **{auto: f"{self.modeling_module}.{name}" for auto, name in self.auto_models.items()},
        }
        self.save_code(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
