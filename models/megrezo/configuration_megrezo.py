"""The config of Megrez-O. As in the original, the Llama's fields stand at its top level."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

from transformers import LlamaConfig, PreTrainedConfig, SiglipVisionConfig
from transformers.configuration_utils import SubConfigSpec

from ...utils.checks import InputError
from ..common.configuration_pruned import PrunedConfigMixin, auto_names
from ..vision.tower_settings import PATCH_FIELDS

SIGLIP_400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}


class MegrezOAudioConfig(PreTrainedConfig):
    """A Whisper encoder under the original's field names. It also answers to those of `WhisperConfig`."""

    model_type = "megrezo_audio"
    base_config_key = "audio_config"
    attribute_map = {
        "num_mel_bins": "n_mels",
        "max_source_positions": "n_ctx",
        "d_model": "n_state",
        "encoder_attention_heads": "n_head",
        "encoder_layers": "n_layer",
    }
    activation_function = "gelu"
    dropout = attention_dropout = activation_dropout = encoder_layerdrop = 0.0
    scale_embedding, pad_token_id, init_std = False, None, 0.02

    n_mels: int = 128
    n_ctx: int = 1500
    n_state: int = 1280
    n_head: int = 20
    n_layer: int = 32
    output_dim: int | None = None
    avg_pool: bool = True
    add_audio_bos_eos_token: bool = True

    @property
    def encoder_ffn_dim(self) -> int:
        return 4 * self.n_state


class MegrezOConfig(PrunedConfigMixin, LlamaConfig):
    """The fields of `LlamaConfig`, and these.

    Args:
        vision_config: A `SiglipVisionConfig` or a dict of its fields. Its pooling head is left out.
        audio_config: A `MegrezOAudioConfig` or a dict of its fields.
        query_num: The tokens that each piece of an image becomes.
        drop_vision_last_layer: Leave out the vision encoder's last layer.
        vision_batch_size: The most pieces that are encoded at once.
        media_start_ids: The markers that open a piece or a clip. With them, a prompt that lacks its media is refused.
        pruning: Settings or a dict of their fields. By default `auto`.
    """

    model_type = stock_model_type = "megrezo"  # transformers has no such model
    modeling_module = "modeling_megrezo"
    supports_audio, supports_token_maps = True, False
    packages = ("einops",)
    auto_models = auto_names("MegrezOModel", "MegrezO", "AutoModelForCausalLM")
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(config_class=SiglipVisionConfig),
        "audio_config": SubConfigSpec(config_class=MegrezOAudioConfig),
    }
    base_model_tp_plan, base_model_pp_plan = {}, {}  # Llama's name its layers without our prefix

    vision_config: Any = None
    audio_config: Any = None
    query_num: int = 64
    drop_vision_last_layer: bool = False
    vision_batch_size: int = 8
    media_start_ids: list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.vision_config is None:
            self.vision_config = SiglipVisionConfig.from_dict({**SIGLIP_400M})
        super().__post_init__(**kwargs)
        self.vision_config = copy(self.vision_config)
        self.vision_config.vision_use_head = False
        audio = self.audio_config
        if not (audio.avg_pool and audio.add_audio_bos_eos_token) or audio.output_dim not in (None, self.hidden_size):
            raise InputError(
                "Megrez-O's audio_config must have avg_pool and add_audio_bos_eos_token on, as the processor counts "
                f"on both, and an output_dim of {self.hidden_size}; got {audio.avg_pool}, "
                f"{audio.add_audio_bos_eos_token} and {audio.output_dim}."
            )

    @property
    def text_config(self) -> Self:
        return self

    @property
    def tower_fields(self) -> tuple[str, ...]:
        return PATCH_FIELDS


def require_converted(source: object, stored_config: Mapping[str, object]) -> None:
    if stored_config.get("model_type") == MegrezOConfig.model_type and "leanvlm_format" not in stored_config:
        raise InputError(f"{source} is in Megrez-O's original layout. Run: leanvlm convert {source} OUT")
