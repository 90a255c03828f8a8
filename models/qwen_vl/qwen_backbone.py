"""What the Qwen-VL backbones share: images and videos come with a grid, from which their tokens get their places."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..chunked.qwen_cues import page_cues
from ..common.image_output import LeanImageOutput
from ..common.modeling_pruned import PrunedBackbone
from ..llama.position_axes import has_axes, token_places
from ..pruning.settings import PruningSettings


class QwenVLBackbone(PrunedBackbone):
    """A family adds `video_places`."""

    kinds = ("image", "video")
    image_options = ("image_grid_thw",)
    video_options: ClassVar[tuple[str, ...]] = ("video_grid_thw",)
    unread_inputs = ("mm_token_type_ids",)

    def build(self, config: Any, tower_class: Any, decoder_class: Any) -> None:
        """In place of the stock `__init__`, which would build a second language model."""
        PreTrainedModel.__init__(self, self.config_class.from_stock(config))
        self.config.pruning_settings()
        self.visual = tower_class._from_config(self.config.vision_config)
        self.language_model = decoder_class._from_config(self.config.text_config)

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        return self._encode("image", settings, pixel_values, options)

    def encode_videos(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        return self._encode("video", settings, pixel_values, options)

    def _encode(self, kind: str, settings: PruningSettings, pixels: Tensor, options: dict[str, Any]) -> Any:
        if (grids := options.get(f"{kind}_grid_thw")) is None:
            raise ValueError(f"The {kind}s' pixels need the processor's {kind}_grid_thw. Pass both.")
        wanted = {name: value for name, value in options.items() if name not in self.media_inputs}
        wanted |= {"output_hidden_states": True} if settings.needs_cues else {}
        encoded = getattr(self, f"get_{kind}_features")(pixels, grids, return_dict=True, **wanted)
        encoded = self.complete(kind, encoded, options)
        if settings.needs_cues:
            frames = _frames(grids)
            inputs = encoded.hidden_states[-2].split(frames.prod(1).tolist())
            encoded.cues = [page_cues(self.visual, *frame) for frame in zip(inputs, frames[:, None], strict=True)]
        return encoded

    def complete(self, kind: str, encoded: Any, options: Mapping[str, Any]) -> Any:
        """Give the tokens their places, and set Qwen3-VL's features for later layers beside the first."""
        fields = dict(encoded)
        by_layer = fields["pooler_output"], *(fields.pop("deepstack_features", None) or ())
        if len(by_layer) > 1:
            by_image = zip(*by_layer, strict=True)
            fields["pooler_output"] = [torch.cat([one.to(own[0].device) for one in own], dim=1) for own in by_image]
        if (grids := options.get(f"{kind}_grid_thw")) is not None and "places" not in fields:
            fields["places"] = [*map(self.places, grids)] if kind == "image" else self.video_places(grids, options)
        return LeanImageOutput(**fields)

    def places(self, grid: Tensor, time_step: Any = 1) -> Tensor:
        merge = self.config.vision_config.spatial_merge_size
        return token_places(self.get_vision_position_ids(0, grid, 1, merge, time_step, device=grid.device))

    def video_places(self, grids: Tensor, options: Mapping[str, Any]) -> list[Tensor]:
        """By default, text stands between the frames, and each is placed like an image."""
        return [*map(self.places, _frames(grids))]

    def run_decoder(self, *args: Any, **inputs: Any) -> Any:
        sees = inputs["images"] is not None or inputs["videos"] is not None
        if sees and inputs["places"] is None and not has_axes(inputs.get("position_ids")):
            raise ValueError(
                "These mm_encoder_outputs do not say where their tokens lie. "
                "Pass image_grid_thw or video_grid_thw beside them."
            )
        return super().run_decoder(*args, **inputs)


def _frames(grids: Tensor) -> Tensor:
    """A grid for each frame."""
    return grids.repeat_interleave(grids[:, 0], dim=0).index_fill(1, grids.new_zeros(1), 1)
