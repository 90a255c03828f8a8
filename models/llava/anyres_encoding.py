"""The images and videos of LLaVA-NeXT and OneVision, with less work in the vision encoder."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import CLIPVisionModel, PreTrainedConfig, SiglipVisionModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

from ...processors.grid_choice import OVERVIEW_ALONE, Grid, lost_detail
from ..batching import own_precision, send
from ..graphs import UNCOMPILED, Graphs
from ..vision.group_encoding import NOT_COMPUTED, PatchStates, encode_groups
from ..vision.patch_groups import as_patches, find_anchors
from ..vision.patch_plans import plan_groups, spectra_on_host, with_reuse
from ..vision.retiling import joined, resized
from ..vision.tower_settings import TowerSettings
from ..vision.vision_encoder import MediaInput

Size = tuple[int, int]  # height and width, in pixels


def size_of(image: MediaInput) -> Size:
    height, width = map(int, image.options["image_sizes"][0])
    return height, width


def grid_for(size: Size, config: PreTrainedConfig) -> Grid:
    return get_anyres_image_grid_shape(size, config.image_grid_pinpoints, config.vision_config.image_size)


def fitted(size: Size, canvas: Sequence[int]) -> Size:
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    return max(1, int(size[0] * scale + 1e-6)), max(1, int(size[1] * scale + 1e-6))


def smaller_sizes(size: Size, config: PreTrainedConfig) -> list[Size]:
    """The sizes at which the image fills a grid of fewer tiles than it has, from the fewest tiles on."""
    sizes = {fitted(size, canvas) for canvas in config.image_grid_pinpoints}
    tiles = {own: prod(grid_for(own, config)) for own in (*sizes, size)}
    return sorted((own for own in sizes if tiles[own] < tiles[size]), key=lambda own: (tiles[own], -prod(own)))


def with_size(image: MediaInput, size: Size | None, tiles: Tensor) -> MediaInput:
    """`tiles` start with the overview. Without a `size`, that is all."""
    sizes = {} if size is None else {"image_sizes": torch.tensor([size])}
    return replace(image, pixels=tiles[None], options={**image.options, **sizes})


def retile_anyres(image: MediaInput, config: PreTrainedConfig, settings: TowerSettings) -> MediaInput:
    """One image as the processor would give it if it were smaller. The overview stays as it is."""
    tiles, size, edge = image.pixels[0], size_of(image), config.vision_config.image_size
    if len(tiles) == 1 or not (settings.tiles or settings.detail_loss):
        return image
    grid, canvas = grid_for(size, config), joined(tiles[1:], grid_for(size, config))
    content = canvas[:, *_centred(fitted(size, canvas.shape[1:]), canvas.shape[1:])]
    sizes = [
        own
        for own in (*smaller_sizes(size, config), size)
        if max(grid_for(own, config)) <= (settings.tiles or max(grid))
    ]
    spectra = spectra_on_host(content)
    if settings.tiles == 1 or not sizes or lost_detail(spectra, (1, 1), edge) < settings.detail_loss:
        return with_size(image, None, tiles[:1])
    chosen = next((own for own in sizes if lost_detail(spectra, own, 1) < settings.detail_loss), None)
    if (chosen := chosen or max(sizes, key=prod)) == size:
        return image
    rows, columns = grid_for(chosen, config)
    smaller = _black(config).to(canvas)[:, None, None].repeat(1, rows * edge, columns * edge)
    with own_precision(tiles.device):
        smaller[:, *_centred(chosen, smaller.shape[1:])] = resized(content[None], *chosen)[0].to(smaller)
    parts = smaller.view(-1, rows, edge, columns, edge).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return with_size(image, chosen, torch.cat([tiles[:1], parts]))


def _black(config: PreTrainedConfig) -> Tensor:
    """The padding's colour in `pixel_values`, as CLIP or SigLIP normalizes them."""
    if config.vision_config.model_type == "clip_vision_model":
        return -torch.tensor(OPENAI_CLIP_MEAN) / torch.tensor(OPENAI_CLIP_STD)
    return -torch.ones(3)


def _centred(size: Size, canvas: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice((whole - own) // 2, (whole - own) // 2 + own) for own, whole in zip(size, canvas, strict=True))


def find_padding(image: MediaInput, config: PreTrainedConfig) -> np.ndarray:
    """(tiles, patches): the patches whose features the model cuts off."""
    side, count = config.vision_config.image_size // config.vision_config.patch_size, image.pixels.shape[1]
    grid = grid_for(size_of(image), config) if count > 1 else OVERVIEW_ALONE
    padding = np.ones(count * side**2, dtype=bool)
    padding[: side**2] = False
    if count > 1:
        indices = joined(torch.arange(side**2, len(padding), device="cpu").view(-1, 1, side, side), grid)
        padding[unpad_image(indices, size_of(image)).flatten().numpy()] = False
    return padding.reshape(count, -1)


def encode_tiles(
    tower: CLIPVisionModel | SiglipVisionModel,
    tiles: Tensor,
    padding: np.ndarray | None,
    depths: Collection[int],
    settings: TowerSettings,
    graphs: Graphs | None = None,
) -> PatchStates:
    """An image's tiles with their `padding`, or else a video's frames. A class token comes first, as in the tower."""
    tiles, side = tiles.to(tower.dtype), isqrt(tower.embeddings.num_patches)
    has_class_token = int(hasattr(tower.embeddings, "class_embedding"))
    patches, anchors = as_patches(tiles.detach(), cast(int, tower.config.patch_size)), None
    if settings.merges or settings.reuse_below:
        with torch.no_grad():
            table = tower.embeddings.position_embedding(torch.arange(side**2, device=tiles.device) + has_class_token)
            anchors = find_anchors(table.view(side, side, -1)).to(tiles.device)
    coarse = settings.merge_tiles_below * (np.arange(len(tiles)) > 0) * (padding is not None)
    group_ids = plan_groups(patches, anchors, coarse, settings)
    if padding is None:
        group_ids = with_reuse(group_ids, patches, anchors, settings).cpu()
    else:
        group_ids = _without_padding(group_ids.cpu(), padding, anchors if settings.merge_tiles_below else None)
    if has_class_token:  # it is computed whenever a patch of its tile is
        first = group_ids.amax(1, keepdim=True).clamp(max=0)
        group_ids = torch.cat([first, group_ids + (group_ids >= 0)], dim=1)
    embedded = tower.embeddings(tiles)
    embedded = tower.pre_layrnorm(embedded) if isinstance(tower, CLIPVisionModel) else embedded
    return encode_groups(tower.encoder.layers, embedded, group_ids, depths, graphs or UNCOMPILED)


def _without_padding(group_ids: Tensor, padding: np.ndarray, anchors: Tensor | None) -> Tensor:
    """No feature of a tile of padding is read. Given the `anchors`, any other tile's padding is one group."""
    if anchors is not None:
        merged = send(padding, group_ids.device) & ~anchors.flatten().cpu()
        name = merged.int().argmax(1, keepdim=True)
        alone = torch.arange(padding.shape[1], device=group_ids.device)
        group_ids = name.where(merged, alone.where(merged.gather(1, group_ids), group_ids))
    return group_ids.masked_fill(send(padding.min(1, keepdims=True), group_ids.device), NOT_COMPUTED)
