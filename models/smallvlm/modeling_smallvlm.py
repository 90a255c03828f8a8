"""SmallVLM. Each image owns one run of visual tokens: its patches, row by row."""

from collections.abc import Sequence
from math import prod
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, Siglip2VisionConfig, Siglip2VisionModel
from transformers.activations import ACT2FN
from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings
from transformers.utils import can_return_tuple

from ...utils.checks import InputError
from ..common.generation_pruned import PrunedGenerationMixin
from ..common.modeling_pruned import LeanCausalLMOutput, PrunedBackbone, PrunedHead
from ..common.stock_likeness import forward_like, in_memory
from ..decoder.modeling_llama import LeanLlamaModel
from ..vision.attention_stats import compute_attention_stats
from ..vision.group_encoding import encode_groups
from ..vision.group_layers import build_group_layers
from ..vision.image_output import EncoderOutputs, LeanImageOutput, in_place_of, shown_in_place
from ..vision.patch_plans import plan_image, smaller_grids, with_fewest_patches
from ..vision.tower_settings import EncoderSettings, TowerSettings
from ..vision.vision_encoder import STOCK_ENCODER, MediaInput, TokenMap
from .configuration_smallvlm import SmallVLMConfig

WITHOUT_SHAPES = "pixel_values need the processor's pixel_attention_mask and spatial_shapes. Pass all three."


class PatchEmbeddings(Siglip2VisionEmbeddings):
    """The stock class casts the pixels to its linear layer's dtype, which is an integer once that is quantized."""

    def forward(self, pixel_values: Tensor, spatial_shapes: torch.LongTensor) -> Tensor:
        patches = self.patch_embedding(pixel_values.to(self.position_embedding.weight.dtype))
        return patches + self.positions(spatial_shapes, patches.shape[1])

    def positions(self, spatial_shapes: torch.LongTensor, length: int) -> Tensor:
        table = self.position_embedding.weight.unflatten(0, (self.position_embedding_size, -1))
        return self.resize_positional_embeddings(table, spatial_shapes, max_length=length)


class SmallVLMTower(Siglip2VisionModel):
    embeddings: PatchEmbeddings
    _no_split_modules = ["PatchEmbeddings", *Siglip2VisionModel._no_split_modules]

    def __init__(self, config: Siglip2VisionConfig) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config)
        build_group_layers(self)

    def run_with_savings(self, image: Tensor, settings: TowerSettings) -> tuple[Tensor, Tensor, Tensor]:
        """For (3, height, width), which may shrink: the output, the last layer's input, and the patches' work."""
        patch, depth = cast(int, self.config.patch_size), len(self.encoder.layers)
        image = with_fewest_patches(image, patch, settings.detail_loss)
        patches = image.unfold(1, patch, patch).unfold(2, patch, patch).permute(1, 2, 3, 4, 0)
        shapes = cast(torch.LongTensor, torch.tensor([patches.shape[:2]], device=image.device))
        with in_memory(self.embeddings.position_embedding):
            embedded = self.embeddings(patches.flatten(2).flatten(0, 1)[None], shapes)
            positions = self.embeddings.positions(shapes, embedded.shape[1])[0]
        group_ids = plan_image(image, positions, patch, settings)
        states, work = encode_groups(self.encoder.layers, embedded, group_ids, (depth - 1, depth))
        return self.post_layernorm(states[depth])[0], states[depth - 1], work[0]


class SmallVLMProjector(nn.Module):
    def __init__(self, config: SmallVLMConfig) -> None:
        super().__init__()
        width = config.text_config.hidden_size
        self.linear_1 = nn.Linear(config.vision_config.hidden_size, width)
        self.act = ACT2FN[config.projector_hidden_act]
        self.linear_2 = nn.Linear(width, width)

    def forward(self, patches: Tensor) -> Tensor:
        return self.linear_2(self.act(self.linear_1(patches)))


class SmallVLMPreTrainedModel(PreTrainedModel):
    config: SmallVLMConfig
    base_model_prefix = "model"
    input_modalities = ["image", "text"]
    supports_gradient_checkpointing = True
    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_attention_backend = True


class SmallVLMSignature(Protocol):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        mm_encoder_outputs: EncoderOutputs | None = None,
        *,
        assistant_masks: Tensor | None = None,
        **kwargs: object,
    ) -> LeanCausalLMOutput: ...


class SmallVLMModel(SmallVLMPreTrainedModel, PrunedBackbone):
    """SmallVLM without its head. `forward` also takes `pruning`, `prompt_mask` and `output_pruning`."""

    image_options = ("pixel_attention_mask", "spatial_shapes")

    def __init__(self, config: SmallVLMConfig) -> None:
        self.init_config(config)
        if config.image_token_id is None or not 0 <= config.image_token_id < config.text_config.vocab_size:
            raise InputError(
                f"image_token_id is {config.image_token_id}, and the embeddings have {config.text_config.vocab_size} "
                "rows. Set it to the processor's image_token_id, and text_config.vocab_size above that."
            )
        self.vision_tower = SmallVLMTower._from_config(config.vision_config)
        self.multi_modal_projector = SmallVLMProjector(config)
        self.language_model = LeanLlamaModel._from_config(config.text_config)
        self.post_init()

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: Tensor,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        **kwargs: object,
    ) -> LeanImageOutput:
        """The vision encoder's output, and in `pooler_output` a tensor (tokens, text width) for each image."""
        if pixel_attention_mask is None or spatial_shapes is None:
            raise InputError(WITHOUT_SHAPES)
        tower = self.vision_tower
        pooling = [tower.head.attention.out_proj] if hasattr(tower, "head") else []
        with in_memory(tower.embeddings.position_embedding, *pooling):
            outputs = tower(pixel_values, pixel_attention_mask, spatial_shapes, return_dict=True, **kwargs)
        real = pixel_attention_mask.to(outputs.last_hidden_state.device, torch.bool)
        features = self.multi_modal_projector(outputs.last_hidden_state[real]).split(real.sum(1).tolist())
        return LeanImageOutput(**outputs, pooler_output=[*features])

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
        """With savings, the images are encoded one by one, and so without padding."""
        if settings.tower is None:
            return super().encode_batch(media, settings)
        if any(media.options.get(name) is None for name in self.image_options):
            raise InputError(WITHOUT_SHAPES)
        tower, outputs = self.vision_tower, []
        for item in self.split_media(media):
            (image,) = self.tile_pixels(item)
            last, before_last, work = tower.run_with_savings(image, settings.tower)
            fields = {"pooler_output": self.multi_modal_projector(last), "patch_work": work[:, None]}
            if settings.attention_stats:
                (fields["attention_stats"],) = compute_attention_stats(tower.encoder.layers[-1], before_last, False)
            outputs.append(in_place_of(image[0].numel() // tower.config.patch_size**2, fields))
        return LeanImageOutput.concatenate(outputs)

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None:
        patch, masks = self.config.vision_config.patch_size, []
        for item in self.split_media(media):
            given, shown = (self.tile_pixels(item, own)[0, 0].numel() // patch**2 for own in (STOCK_ENCODER, settings))
            masks.append(shown_in_place(given, shown))
        return torch.cat(masks)

    def attention_stats(self, media: MediaInput, hidden_states: Sequence[Tensor]) -> list[Tensor]:
        layer, inputs = self.vision_tower.encoder.layers[-1], hidden_states[-2]
        real = media.options["pixel_attention_mask"].to(inputs.device, torch.bool)
        stats = compute_attention_stats(layer, inputs, has_class_token=False, real=real)
        return [stats[real.to(stats.device)]]

    def token_map(self, media: MediaInput, tokens: int, shown: Tensor | None = None) -> TokenMap:
        indices = torch.arange(tokens) if shown is None else shown.nonzero()[:, 0]
        grids = smaller_grids(tuple(media.options["spatial_shapes"][0].tolist()))
        return TokenMap(indices.view(1, *next(grid for grid in grids if prod(grid) == len(indices))))

    def tile_pixels(self, media: MediaInput, settings: EncoderSettings = STOCK_ENCODER) -> Tensor:
        (rows, columns), edge = media.options["spatial_shapes"][0].tolist(), self.config.vision_config.patch_size
        patches = media.pixels[0, : rows * columns].view(rows, columns, edge, edge, 3)
        image = patches.permute(4, 0, 2, 1, 3).reshape(3, rows * edge, -1)
        return with_fewest_patches(image, edge, settings.tower.detail_loss if settings.tower else 0)[None]

    forward = forward_like(SmallVLMSignature, without=("labels", "logits_to_keep", "assistant_masks"))


class SmallVLMForConditionalGeneration(PrunedGenerationMixin, SmallVLMPreTrainedModel, PrunedHead):
    """SmallVLM, which prunes visual tokens by `config.pruning`. It takes the outputs of `SmallVLMProcessor`."""

    model: SmallVLMModel
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}  # a tied table is sharded

    def __init__(self, config: SmallVLMConfig) -> None:
        self.build(config, SmallVLMModel)

    def get_image_features(self, *args: Tensor, **kwargs: Any) -> LeanImageOutput:
        return self.model.get_image_features(*args, **kwargs)

    forward = forward_like(SmallVLMSignature)

    def pruned_forward(self, *, assistant_masks: Tensor | None = None, **inputs: Any) -> LeanCausalLMOutput:
        """`assistant_masks` is not read. It is accepted since `apply_chat_template` returns it beside `prompt_mask`."""
        return super().pruned_forward(**inputs)
