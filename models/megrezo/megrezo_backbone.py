"""Megrez-O without its head: two encoders, and the language model that their tokens go into."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, LlamaConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ..common.image_output import LeanImageOutput, features_for_tokens, in_columns
from ..common.modeling_pruned import LeanModelOutput, PrunedBackbone, within_prompt
from ..common.own_processor import WHERE_FROM, input_device
from ..common.tower_cues import tower_cues
from ..llama.modeling_llama import LeanLlamaModel
from ..llama.pruning_decoder import embed
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings
from .configuration_megrezo import MegrezOConfig, require_converted
from .media_bounds import AUDIO, IMAGE, MODALITIES, TEXT, locate_media
from .megrezo_towers import ClipEncoder, CrossAttention, Resampler, StripTower, pair_means


class MegrezOPreTrainedModel(PreTrainedModel):
    config: MegrezOConfig
    base_model_prefix = "model"
    input_modalities = ("image", "audio", "text")
    supports_gradient_checkpointing = True
    _no_split_modules = ["Resampler", "StripEmbeddings"]  # noqa: RUF012
    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_attention_backend = True

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """The original layout has our `model_type`, so the Auto classes would load it with random weights."""
        source, where = pretrained_model_name_or_path, {name: kwargs[name] for name in WHERE_FROM if name in kwargs}
        if source is not None:
            require_converted(source, PreTrainedConfig.get_config_dict(source, token=kwargs.get("token"), **where)[0])
        return super().from_pretrained(source, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Resampler):
            initialization.normal_(module.query, std=self.config.initializer_range)
            initialization.normal_(module.proj, std=len(module.proj) ** -0.5)
        elif isinstance(module, CrossAttention):
            initialization.xavier_uniform_(module.in_proj_weight)
            initialization.zeros_(module.in_proj_bias)


class MegrezOModel(MegrezOPreTrainedModel, PrunedBackbone):
    """Megrez-O without its head. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    _tp_plan: ClassVar[dict[str, str]] = {
        f"language_model.{name}": style for name, style in LlamaConfig.base_model_tp_plan.items()
    }
    kinds = ()  # its media come with their bounds, and have no tokens of their own

    def __init__(self, config: MegrezOConfig) -> None:
        super().__init__(MegrezOConfig.from_stock(config))
        config.pruning_settings()
        self.vision_tower = StripTower._from_config(config.vision_config, drop_last_layer=config.drop_vision_last_layer)
        self.resampler = Resampler(config.query_num, config.vision_config.hidden_size, config.hidden_size)
        self.audio_tower = ClipEncoder._from_config(config.audio_config)
        self.audio_projector = nn.Linear(config.audio_config.n_state, config.hidden_size)
        self.audio_ends = nn.Embedding(2, config.hidden_size)  # the rows before and after a clip's own
        self.language_model = LeanLlamaModel._from_config(config)
        self.post_init()

    def get_image_features(
        self, image_encoding: Mapping[str, Any], with_cues: bool = False, **kwargs: Any
    ) -> LeanImageOutput:
        """In `pooler_output`, a tensor (query_num, width) for each piece."""
        tower = self.vision_tower
        features: list[Tensor] = []
        all_cues: list[Tensor] = []
        pieces = zip(image_encoding["pixel_values"], image_encoding["tgt_sizes"], strict=True)
        for (rows, columns), alike in groupby(pieces, lambda piece: (int(piece[1][0]), int(piece[1][1]))):
            width = rows * columns * self.config.vision_config.patch_size
            for strips in torch.stack([strip[..., :width] for strip, _ in alike]).split(self.config.vision_batch_size):
                patches, before_last = tower(strips.to(input_device(tower)), rows, columns)
                cues = tower_cues(tower.encoder.layers[-1], before_last, has_class_token=False) if with_cues else None
                tokens, cues = self.resampler(patches, rows, columns, cues)
                features += tokens
                all_cues += cues if with_cues else []
        return LeanImageOutput(pooler_output=features, cues=all_cues or None)

    def get_audio_features(
        self, audio_encoding: Mapping[str, Any], with_cues: bool = False, **kwargs: Any
    ) -> LeanImageOutput:
        """In `pooler_output`, a tensor (tokens + 2, width) for each clip. Only the clip's own frames are read."""
        tower, features, all_cues = self.audio_tower, [], []
        for mels, (steps, _) in zip(audio_encoding["input_audios"], audio_encoding["input_audio_lengths"], strict=True):
            if len(mels) != tower.config.n_mels or not 2 <= steps <= tower.config.n_ctx:
                raise ValueError(
                    f"A clip has {len(mels)} mel bins and {int(steps)} steps, and the encoder takes "
                    f"{tower.config.n_mels} bins and 2 to {tower.config.n_ctx} steps. Use this model's own processor."
                )
            states, before_last = tower(mels[None, :, : 2 * int(steps)].to(input_device(tower)))
            tokens = self.audio_projector(states[0])
            first, last = self.audio_ends(torch.arange(2, device=tokens.device)).to(tokens).chunk(2)
            features.append(torch.cat([first, tokens, last]))
            if with_cues:
                cues = tower_cues(tower.layers[-1], before_last, has_class_token=False, norm="self_attn_layer_norm")
                all_cues.append(pad(pair_means(cues)[0], (0, 0, 1, 1)))
        return LeanImageOutput(pooler_output=features, cues=all_cues or None)

    def separate_media(self, inputs: Mapping[str, Any], cached: int = 0) -> tuple[dict[str, Any], dict[str, Any]]:
        """The bounds become `mm_token_type_ids`. Media within the first `cached` columns are left out."""
        rest = dict(inputs)
        encodings = {modality.encoding: rest.pop(modality.encoding, None) for modality in MODALITIES}
        if not any(encodings.values()):
            return rest, {}
        if rest.get("mm_encoder_outputs"):
            raise ValueError("Pass either the processor's encodings or mm_encoder_outputs, not both.")
        tokens = rest["input_ids"] if rest.get("inputs_embeds") is None else rest["inputs_embeds"]
        if tokens is None:
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        types, unread = locate_media(encodings, tokens, self.config.query_num, cached)
        return rest | {"mm_token_type_ids": types}, unread

    def encode_media(
        self, inputs: Mapping[str, Any], media: Mapping[str, Any], settings: PruningSettings
    ) -> dict[str, Any]:
        encoded = {}
        if "image_encoding" in media:
            encoded["image"] = self.get_image_features(media["image_encoding"], settings.needs_cues)
        if "audio_encoding" in media:
            with_cues = settings.needs_cues and settings.for_audio is not None
            encoded["audio"] = self.get_audio_features(media["audio_encoding"], with_cues)
        return encoded

    def encoded(self, inputs: Mapping[str, Any], settings: PruningSettings, cached: int = 0) -> dict[str, Any]:
        """The inputs with `mm_encoder_outputs` and `mm_token_type_ids` in place of the processor's encodings."""
        rest, media = self.separate_media(inputs, cached)
        return rest | {"mm_encoder_outputs": self.encode_media(rest, media, settings)} if media else rest

    def joined(self, embeddings: Tensor, types: Tensor, encoded: Mapping[str, Any]) -> Tensor:
        """The embeddings with the media's features over their fillers."""
        for name, token_type, *_ in MODALITIES:
            marks = types == token_type
            if encoded.get(name) is not None or marks.any():
                parts = encoded[name].pooler_output if encoded.get(name) is not None else []
                features = features_for_tokens(marks, parts, name).to(embeddings)
                embeddings = embeddings.masked_scatter(marks[..., None], features)
        return embeddings

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        image_encoding: Mapping[str, Any] | None = None,
        audio_encoding: Mapping[str, Any] | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        mm_encoder_outputs: dict[str, Any] | None = None,
        mm_token_type_ids: Tensor | None = None,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        settings = self.config.pruning_settings(pruning)
        embeddings = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        given = {"image_encoding": image_encoding, "audio_encoding": audio_encoding, "inputs_embeds": embeddings}
        given |= {"mm_encoder_outputs": mm_encoder_outputs, "mm_token_type_ids": mm_token_type_ids}
        inputs = self.encoded(given, settings)
        encoded, types = inputs["mm_encoder_outputs"] or {}, inputs["mm_token_type_ids"]
        if types is None and encoded:
            raise ValueError("mm_encoder_outputs need mm_token_type_ids. model.model.encoded(inputs, ...) makes both.")
        types = embeddings.new_full(embeddings.shape[:2], TEXT, dtype=torch.long) if types is None else types
        types = types.to(embeddings.device)
        if encoded or embeddings.shape[1] > 1 or cache is None:  # a decoding step has nothing to place
            prompt = within_prompt(torch.ones_like(types, dtype=torch.bool), prompt_mask)
            types = types if encoded else types.masked_fill(~prompt, TEXT)  # an assistant drafts without the media
            self._require_media(input_ids, types, prompt)
            embeddings = self.joined(embeddings, types, encoded)
            if settings.prunes and input_ids is None and not encoded:
                self.warn_of_bare_embeddings()
        audio = types == AUDIO
        return self.run_decoder(
            embeddings,
            settings,
            visual=types == IMAGE,
            images=encoded.get("image"),
            audio=audio & audio.roll(1, 1) & audio.roll(-1, 1),  # a clip's first and last row mark its ends, and stay
            clips=encoded.get("audio"),
            cues=_cues(types, encoded, settings) if settings.needs_cues else None,
            cache=cache,
            prompt_mask=prompt_mask,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **kwargs,
        )

    def _require_media(self, input_ids: Tensor | None, types: Tensor, prompt: Tensor) -> None:
        if input_ids is None or not self.config.media_start_ids:
            return
        opens = torch.isin(input_ids, input_ids.new_tensor(self.config.media_start_ids)).to(types.device)
        bare = (opens & prompt)[:, :-1] & (types[:, 1:] == TEXT)
        if bare.any():
            row, column = bare.nonzero()[0].tolist()
            raise ValueError(
                f"Row {row} opens an image or a clip at column {column}, but none is given for it. "
                "Pass the processor's whole output, with image_encoding and audio_encoding."
            )


def _cues(types: Tensor, encoded: Mapping[str, Any], settings: PruningSettings) -> Tensor | None:
    """Both towers' cues in their columns, the narrower ones filled up with zeros. None if some are missing."""
    pruned = {"image": settings.drops_tokens, "audio": settings.for_audio is not None}
    needed = [one for one in MODALITIES if pruned[one.name] and encoded.get(one.name) is not None]
    if not needed or not all(encoded[one.name].get("cues") for one in needed):
        return None
    parts = [in_columns(types == one.token_type, encoded[one.name].cues) for one in needed]
    width = max(part.shape[-1] for part in parts)
    return torch.stack([pad(part, (0, width - part.shape[-1])) for part in parts]).sum(0)
