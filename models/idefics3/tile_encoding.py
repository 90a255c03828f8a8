"""From the processor's tiles to image features, with less work in the vision encoder."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

from ...processors.grid_choice import OVERVIEW_ALONE, Grid
from ...utils.checks import InputError
from ..batching import concatenated, send
from ..graphs import UNCOMPILED, Graphs
from ..vision.attention_stats import compute_attention_stats
from ..vision.image_output import LeanImageOutput
from ..vision.patch_groups import as_patches
from ..vision.patch_plans import plan_groups, with_reuse
from ..vision.retiling import Retiled, retile_images
from ..vision.tower_settings import EncoderSettings, TowerSettings
from .merging_tower import NOT_COMPUTED, GroupedStates, MergingTower
from .tile_grids import ImageTiles
from .tile_layout import tile_indices


class Encoded(NamedTuple):
    """The fields of a `LeanImageOutput` for one image, each as (tokens, ...)."""

    pooler_output: Tensor
    shown: Tensor
    patch_work: Tensor
    attention_stats: Tensor


@dataclass(frozen=True)
class TileEncoder:
    """Lives for one call. An accelerator gets all images at once; a CPU, for its cache's sake, one by one."""

    vision_model: MergingTower
    connector: Idefics3Connector
    settings: EncoderSettings
    per_tile: int  # tokens
    depth: int  # of the language model
    graphs: Graphs = UNCOMPILED

    @property
    def tower(self) -> TowerSettings:
        return self.settings.tower or TowerSettings()

    def real_tiles(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> list[Tensor] | None:
        """Each row's tiles, without the all-zero ones that pad it. None if they allow no savings and need none."""
        real, edge = pixel_values.flatten(2).any(2).bool(), self.vision_model.config.image_size
        whole = real if pixel_mask is None else pixel_mask.flatten(2).all(2)
        is_real, is_whole = torch.stack([real, whole.to(real)]).cpu().numpy()
        if pixel_values.shape[-2:] == (edge, edge) and is_whole[is_real].all():
            tiles = pixel_values.flatten(0, 1)
            tiles = tiles if is_real.all() else tiles.index_select(0, send(np.flatnonzero(is_real), tiles.device))
            return [*tiles.to(self.vision_model.dtype).split(is_real.sum(1).tolist())]
        cause = (
            f"Tower savings need whole tiles of {edge} x {edge} pixels; got {tuple(pixel_values.shape[-2:])} or "
            "a pixel_attention_mask that hides some. Leave the processor's max_image_size as it is."
        )
        if not self.settings.is_optional:
            raise InputError(cause)
        warnings.warn(f"These images are encoded in full. {cause}", stacklevel=2)
        return None

    def without_savings(self, stock: LeanImageOutput) -> LeanImageOutput:
        """The stock encoder's output, with the record that every token is shown and every patch computed."""
        features, patches = stock.pooler_output, self.connector.scale_factor**2
        shown = [part.new_ones(len(part), dtype=torch.bool) for part in features]
        work = [part.new_ones(len(part), patches, dtype=torch.float32) for part in features]
        return LeanImageOutput(**stock, shown=shown, patch_work=work)

    def encode(self, tiles: Tensor, rows: Sequence[Sequence[ImageTiles]]) -> LeanImageOutput:
        """`rows` has the images of each row."""
        layouts, device = [image for row in rows for image in row], tiles.device
        images, grids = tiles.split([one.given for one in layouts]), [one.grid for one in layouts]
        continues = self._continues_video(rows)
        parts = _runs(continues) if device.type == "cpu" else [slice(None)]
        chosen = [image for part in parts for image in retiled(images[part], layouts[part], self.tower)]
        needed = self._needed_tokens(chosen, [len(row) for row in rows])
        anchors = self.vision_model.anchors(device) if self.tower.merges or self.tower.reuse_below else None
        by_part = (self._encode_images(grids[own], chosen[own], needed[own], continues[own], anchors) for own in parts)
        encoded = [image for part in by_part for image in part]
        names = [name for name in Encoded._fields if name != "attention_stats" or self.settings.attention_stats]
        return LeanImageOutput(**{name: [getattr(image, name) for image in encoded] for name in names})

    def shown(self, tiles: Tensor, rows: Sequence[Sequence[ImageTiles]]) -> Tensor:
        """The tokens that `encode` will show."""
        layouts = [image for row in rows for image in row]
        chosen = retiled(tiles.split([one.given for one in layouts]), layouts, self.tower)
        shown = [
            np.isin(np.arange(prod(layout.grid) + 1), tile_indices(layout.grid, image.grid))
            for layout, image in zip(layouts, chosen, strict=True)
        ]
        return torch.from_numpy(np.concatenate(shown).repeat(self.per_tile))

    def _continues_video(self, rows: Sequence[Sequence[ImageTiles]]) -> list[bool]:
        """For each image, whether it may reuse the one before. A video's frames come as images of one tile each."""
        may_reuse = self.tower.reuses and self.settings.selector is None
        are_frames = [[False, *(may_reuse and image.grid == OVERVIEW_ALONE for image in row)] for row in rows]
        return [before and own for row in are_frames for before, own in pairwise(row)]

    def _needed_tokens(self, images: Sequence[Retiled], per_row: Sequence[int]) -> list[np.ndarray]:
        """For each image, which of its tokens the encoder must compute: (tiles, tokens per tile)."""
        per_tile, selector, needed = self.per_tile, self.settings.selector, []
        for counts in np.split([len(image.tiles) for image in images], np.cumsum(per_row[:-1], dtype=int)):
            if tokens := int(counts.sum()) * per_tile:
                mask = selector.needed_tokens(tokens, self.depth) if selector else None
                own = np.ones(tokens, dtype=bool) if mask is None else mask.cpu().numpy()
                needed += np.split(own.reshape(-1, per_tile), counts.cumsum()[:-1])
        return needed

    def _encode_images(
        self,
        grids: list[Grid],
        images: list[Retiled],
        needed: list[np.ndarray],
        continues: list[bool],
        anchors: Tensor | None,
    ) -> list[Encoded]:
        """Each image's tokens, in the indices of the processor's. Those of tiles that were left out are zeros."""
        states = self._run_tower(images, np.concatenate(needed), continues, anchors)
        features = self.connector(states.last)
        attention_stats = features.new_zeros(*features.shape[:2], 0)
        if states.before_last is not None:
            attention_stats = self.attention_stats(states.before_last)
        shown = features.new_ones(features.shape[:2], dtype=torch.bool)
        fields = features, shown, self.by_token(states.work[..., None])[..., 0], attention_stats
        sizes = np.array([prod(grid) + 1 for grid in grids])
        firsts = zip(sizes.cumsum() - sizes, grids, images, strict=True)
        indices = np.concatenate([first + np.array(tile_indices(grid, image.grid)) for first, grid, image in firsts])
        return [*map(Encoded, *(_placed(field, indices, sizes) for field in fields))]

    def _run_tower(
        self, images: list[Retiled], needed: np.ndarray, continues: list[bool], anchors: Tensor | None
    ) -> GroupedStates:
        tower, tiles = self.vision_model, concatenated([image.tiles for image in images])
        own = torch.arange(tower.embeddings.num_patches, device="cpu")
        saves = anchors is not None or any(continues)
        group_ids = self._group_ids(images, tiles, continues, anchors).cpu() if saves else own.expand(len(tiles), -1)
        patches = self.by_token(own[None, :, None]).flatten()  # token by token
        wanted = torch.from_numpy(needed).repeat_interleave(len(patches) // needed.shape[1], dim=1)
        group_ids = group_ids.masked_fill(~wanted[:, patches.argsort()], NOT_COMPUTED)
        return tower.run_groups(tiles, group_ids, self.graphs, self.settings.attention_stats)

    def _group_ids(self, images: list[Retiled], tiles: Tensor, continues: list[bool], anchors: Tensor | None) -> Tensor:
        """An overview is always merged finely, since large objects and large print are recognised from it."""
        tower = self.tower
        own = [tower.merge_scenes_below if image.is_scene else tower.merge_tiles_below for image in images]
        by_tile = np.concatenate([[one] * (len(image.tiles) - 1) + [0] for one, image in zip(own, images, strict=True)])
        cut = partial(as_patches, patch=cast(int, self.vision_model.config.patch_size))
        if tiles.is_cpu and not any(continues):  # one tile's pixels stay in the cache
            pairs = zip(tiles.detach().split(1), by_tile[:, None], strict=True)
            return torch.cat([plan_groups(cut(tile), anchors, own, tower) for tile, own in pairs])
        group_ids = plan_groups(patches := cut(tiles.detach()), anchors, by_tile, tower)
        if not any(continues):
            return group_ids
        videos = _runs(np.repeat(continues, [len(image.tiles) for image in images]).tolist())
        return torch.cat([with_reuse(group_ids[video], patches[video], anchors, tower) for video in videos])

    def by_token(self, values: Tensor) -> Tensor:
        """(tiles, patches, size) as (tiles, tokens, patches per token, size), the way the connector joins patches."""
        joined = self.connector.pixel_shuffle(values.contiguous(), self.connector.scale_factor)
        return joined.unflatten(-1, (-1, values.shape[-1]))

    def attention_stats(self, before_last: Tensor) -> Tensor:
        """`compute_attention_stats` of the last layer, as means over each token's patches."""
        layer = self.vision_model.encoder.layers[-1]
        return self.by_token(compute_attention_stats(layer, before_last, has_class_token=False)).mean(2)


def retiled(images: Sequence[Tensor], layouts: Sequence[ImageTiles], tower: TowerSettings) -> list[Retiled]:
    """The tiles to encode. What the processor has chosen stays as it is."""
    pairs = [*zip(images, layouts, strict=True)]
    stock = [(tiles, layout.grid) for tiles, layout in pairs if layout.choice is None]
    chosen = iter(retile_images([tiles for tiles, _ in stock], [grid for _, grid in stock], tower))
    return [Retiled(tiles, *layout.choice) if layout.choice else next(chosen) for tiles, layout in pairs]


def _runs(continues: Sequence[bool]) -> list[slice]:
    """Each entry that continues none, with those that continue it."""
    starts = [index for index, own in enumerate(continues) if not own]
    return [slice(*ends) for ends in pairwise([*starts, len(continues)])]


def _placed(values: Tensor, indices: np.ndarray, sizes: np.ndarray) -> tuple[Tensor, ...]:
    """Put (tiles, tokens, ...) at `indices` among all tiles, and cut that into images of `sizes` tiles."""
    everything = values.new_zeros(int(sizes.sum()), *values.shape[1:])
    tokens = everything.index_copy(0, send(indices, values.device), values).flatten(0, 1)
    return tokens.split((sizes * values.shape[1]).tolist())
