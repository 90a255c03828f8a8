"""What LLaVA-NeXT and OneVision share: an overview, then a grid of tiles with a learnt token at the end of each line.

Those tokens stand in image tokens, and are pruned like any other.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from ..common.offloading import NewlineStaysInMemory, in_memory
from ..pruning.settings import PruningSettings
from .llava_backbone import LlavaBackbone


class AnyResBackbone(NewlineStaysInMemory, LlavaBackbone):
    """A family adds `pack`."""

    def build(self, config: Any, projector_class: Any) -> None:
        super().build(config, projector_class)
        width, self.vocab_size = config.text_config.hidden_size, config.text_config.vocab_size
        self.image_newline = nn.Parameter(torch.randn(width, dtype=self.dtype) * width**-0.5)

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        if options.get("image_sizes") is None:
            raise ValueError("pixel_values need the processor's image_sizes. Pass both.")
        with in_memory(self):  # `generate` encodes before `forward`
            return super().encode_images(tokens, visual, settings, pixel_values, **options)

    def tile_counts(self, options: dict[str, Any]) -> list[int]:
        grids, edge = self.config.image_grid_pinpoints, self.config.vision_config.image_size
        return [image_size_to_num_patches(size, grids, edge) for size in options["image_sizes"]]

    def arrange_cues(self, cues: Tensor, options: dict[str, Any]) -> list[Tensor]:
        return self.pack(cues.split(self.tile_counts(options)), cues.new_zeros(cues.shape[-1]), options)

    def pack(self, images: Sequence[Tensor], newline: Tensor, options: dict[str, Any]) -> list[Tensor]:
        """Lay out any values (tiles, patches, size) of each image as the stock model lays out its features."""
        raise NotImplementedError
