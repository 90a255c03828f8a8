"""Megrez-O without its head: two encoders, and the language model that their tokens go into."""

import os
from collections.abc import Mapping
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, LlamaConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...utils.checks import InputError
from ..batching import input_device
from ..common.modeling_pruned import LeanModelOutput, ModelInputs, PrunedBackbone, within_prompt
from ..common.own_processor import WHERE_FROM
from ..decoder.modeling_llama import LeanLlamaModel
from ..decoder.pruning_decoder import embed, ids_or_embeds
from ..pruning.methods import Pruning
from ..vision.attention_stats import compute_attention_stats
from ..vision.image_output import (
    EncoderOutputs,
    LeanImageOutput,
    in_place_of,
    require_matching_images,
)
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import STOCK_ENCODER, EncodedMedia, MediaInput
from .configuration_megrezo import MegrezOConfig, require_converted
from .media_bounds import MODALITIES, TEXT, Encoding, locate_media, masks_of
from .megrezo_towers import ClipEncoder, CrossAttention, Resampler, StripTower, pair_means


class MegrezOPreTrainedModel(PreTrainedModel):
    config: MegrezOConfig
    base_model_prefix = "model"
    input_modalities = ["image", "audio", "text"]
    supports_gradient_checkpointing = True
    _no_split_modules = ["Resampler", "StripEmbeddings"]
    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_attention_backend = True

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: object, **kwargs: Any
    ) -> Any:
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

    _tp_plan = {f"language_model.{name}": style for name, style in LlamaConfig.base_model_tp_plan.items()}
    kinds = ()  # its media come with their bounds, and have no tokens of their own

    def __init__(self, config: MegrezOConfig) -> None:
        self.init_config(config)
        self.vision_tower = StripTower._from_config(config.vision_config, drop_last_layer=config.drop_vision_last_layer)
        self.resampler = Resampler(config.query_num, config.vision_config.hidden_size, config.hidden_size)
        self.audio_tower = ClipEncoder._from_config(config.audio_config)
        self.audio_projector = nn.Linear(config.audio_config.n_state, config.hidden_size)
        self.audio_ends = nn.Embedding(2, config.hidden_size)  # the rows before and after a clip's own
        self.language_model = LeanLlamaModel._from_config(config)
        self.post_init()

    def get_image_features(
        self, image_encoding: Encoding, output_attention_stats: bool = False, **kwargs: object
    ) -> LeanImageOutput:
        """In `pooler_output`, a tensor (query_num, width) for each piece."""
        tower = self.vision_tower
        features: list[Tensor] = []
        all_stats: list[Tensor] = []
        pieces = zip(image_encoding["pixel_values"], image_encoding["tgt_sizes"], strict=True)
        for (rows, columns), alike in groupby(pieces, lambda piece: (int(piece[1][0]), int(piece[1][1]))):
            width = rows * columns * self.config.vision_config.patch_size
            for strips in torch.stack([strip[..., :width] for strip, _ in alike]).split(self.config.vision_batch_size):
                patches, before_last = tower(strips.to(input_device(tower)), rows, columns)
                layer = tower.encoder.layers[-1]
                stats = compute_attention_stats(layer, before_last, False) if output_attention_stats else None
                tokens, stats = self.resampler(patches, rows, columns, stats)
                features += tokens
                all_stats += stats if output_attention_stats else []
        return LeanImageOutput(pooler_output=features, attention_stats=all_stats or None)

    def get_audio_features(
        self, audio_encoding: Encoding, output_attention_stats: bool = False, **kwargs: object
    ) -> LeanImageOutput:
        """In `pooler_output`, a tensor (tokens + 2, width) for each clip. Only the clip's own frames are read."""
        tower, features, all_stats = self.audio_tower, [], []
        for mels, (steps, _) in zip(audio_encoding["input_audios"], audio_encoding["input_audio_lengths"], strict=True):
            if len(mels) != tower.config.n_mels or not 2 <= steps <= tower.config.n_ctx:
                raise InputError(
                    f"A clip has {len(mels)} mel bins and {int(steps)} steps, and the encoder takes "
                    f"{tower.config.n_mels} bins and 2 to {tower.config.n_ctx} steps. Use this model's own processor."
                )
            states, before_last = tower(mels[None, :, : 2 * int(steps)].to(input_device(tower)))
            tokens = self.audio_projector(states[0])
            first, last = self.audio_ends(torch.arange(2, device=tokens.device)).to(tokens).chunk(2)
            features.append(torch.cat([first, tokens, last]))
            if output_attention_stats:
                stats = compute_attention_stats(tower.layers[-1], before_last, False, "self_attn_layer_norm")
                all_stats.append(pad(pair_means(stats)[0], (0, 0, 1, 1)))
        return LeanImageOutput(pooler_output=features, attention_stats=all_stats or None)

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        pixels, sizes = media.pixels.split(media.options["widths"].tolist(), -1), media.options["sizes"].cpu()
        if media.kind == "image" and settings.tower is not None:
            pieces = zip(pixels, sizes.tolist(), strict=True)
            outputs = [self._encode_piece(*piece, settings.tower, settings.attention_stats) for piece in pieces]
            return LeanImageOutput.concatenate(outputs)
        encoding = dict(zip(MODALITIES[media.kind].keys, (pixels, sizes), strict=True))
        return getattr(self, f"get_{media.kind}_features")(encoding, settings.attention_stats)

    def _encode_piece(
        self, strip: Tensor, size: list[int], settings: TowerSettings, with_stats: bool
    ) -> LeanImageOutput:
        """However few patches a piece has, the resampler draws as many tokens from it."""
        tower = self.vision_tower
        patches, before_last, grid, work = tower.run_with_savings(strip.to(input_device(tower)), size[0], settings)
        stats = compute_attention_stats(tower.encoder.layers[-1], before_last, False) if with_stats else None
        (tokens,), stats = self.resampler(patches, *grid, stats)
        fields = {"pooler_output": tokens, "patch_work": (work.sum() / prod(size)).expand(len(tokens), 1)}
        return in_place_of(len(tokens), fields | ({"attention_stats": stats[0]} if with_stats else {}))

    def split_media(self, media: MediaInput) -> list[MediaInput]:
        """An item is one slice of an image, or one clip."""
        return [media.item(*pair) for pair in enumerate(media.pixels.split(media.options["widths"].tolist(), -1))]

    def encode(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> EncodedMedia:
        """Each token sums up the whole item."""
        output = self.encode_batch(media, settings)
        zeros = torch.zeros(len(output.pooler_output[0]), dtype=torch.long)
        return EncodedMedia(output, (1, 1, 1), zeros, zeros[:, None] + torch.tensor([0.0, 0, 1, 1]))

    def separate_media(
        self, inputs: Mapping[str, object], cached: int = 0
    ) -> tuple[ModelInputs, dict[str, MediaInput]]:
        """The bounds become `mm_token_type_ids`. Media within the first `cached` columns are left out."""
        rest: ModelInputs = dict(inputs)
        encodings = {kind: rest.pop(f"{kind}_encoding", None) for kind in MODALITIES}
        if not any(encodings.values()):
            return rest, {}
        if rest.get("mm_encoder_outputs"):
            raise InputError("Pass either the processor's encodings or mm_encoder_outputs, not both.")
        embeddings = rest.get("inputs_embeds")
        tokens = ids_or_embeds(rest["input_ids"] if embeddings is None else None, embeddings)
        types, media = locate_media(encodings, tokens, self.config, cached)
        return rest | {"mm_token_type_ids": types}, media

    def find_media_tokens(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if (types := inputs.get("mm_token_type_ids")) is None:
            tokens = ids_or_embeds(inputs.get("input_ids"), inputs.get("inputs_embeds"))
            types = torch.full(tokens.shape[:2], TEXT, device=tokens.device)
        return masks_of(types)

    def encoded(self, inputs: Mapping[str, object], settings: Pruning | None, cached: int = 0) -> ModelInputs:
        """The inputs with `mm_encoder_outputs` and `mm_token_type_ids` in place of the processor's encodings."""
        rest, media = self.separate_media(inputs, cached)
        return rest | {"mm_encoder_outputs": self.encode_media(rest, media, settings)} if media else rest

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        image_encoding: Encoding | None = None,
        audio_encoding: Encoding | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        mm_encoder_outputs: EncoderOutputs | None = None,
        mm_token_type_ids: Tensor | None = None,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        resolved = self.config.resolve_pruning(pruning)
        embeddings = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        encodings = {"image_encoding": image_encoding, "audio_encoding": audio_encoding}
        given = {**encodings, "inputs_embeds": embeddings, "mm_encoder_outputs": mm_encoder_outputs}
        inputs = self.encoded(given, resolved)
        media = {kind: one for kind, one in (inputs["mm_encoder_outputs"] or {}).items() if one is not None}
        types = inputs.get("mm_token_type_ids", mm_token_type_ids)
        if types is None and media:
            raise InputError("mm_encoder_outputs need mm_token_type_ids. model.model.encoded(inputs, ...) makes both.")
        types = embeddings.new_full(embeddings.shape[:2], TEXT, dtype=torch.long) if types is None else types
        types = types.to(embeddings.device)
        if media or embeddings.shape[1] > 1 or cache is None:  # a decoding step has nothing to place
            prompt = within_prompt(torch.ones_like(types, dtype=torch.bool), prompt_mask)
            types = types if media else types.masked_fill(~prompt, TEXT)  # an assistant drafts without the media
            self._require_media(input_ids, types, prompt)
            for kind in MODALITIES.keys() - media.keys():
                require_matching_images(masks_of(types)[kind], [], kind)
        kwargs |= {"prompt_mask": prompt_mask, "attention_mask": attention_mask, "position_ids": position_ids}
        return self.run_decoder(input_ids, embeddings, masks_of(types), media, resolved, cache, **kwargs)

    def _require_media(self, input_ids: Tensor | None, types: Tensor, prompt: Tensor) -> None:
        if input_ids is None or not self.config.media_start_ids:
            return
        opens = torch.isin(input_ids, input_ids.new_tensor(self.config.media_start_ids)).to(types.device)
        bare = (opens & prompt)[:, :-1] & (types[:, 1:] == TEXT)
        if bare.any():
            row, column = bare.nonzero()[0].tolist()
            raise InputError(
                f"Row {row} opens an image or a clip at column {column}, but none is given for it. "
                "Pass the processor's whole output, with image_encoding and audio_encoding."
            )
