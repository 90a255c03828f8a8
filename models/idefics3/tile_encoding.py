"""From the processor's tiles to image features, with less work in the tower."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..common.image_output import LeanImageOutput, require_matching_images
from ..common.tower_cues import tower_cues
from ..pruning.batching import send
from ..pruning.patch_groups import as_patches, find_leaders
from ..pruning.retiling import Retiled, retile_images
from ..pruning.settings import PruningSettings
from ..pruning.tower_settings import TowerSettings
from .merging_tower import NOT_COMPUTED, GroupedStates
from .tile_layout import TiledImage, read_layouts

CPU_TILES_AT_ONCE = 3  # with more, a CPU loses a tenth of the time to fetching fresh memory


class Encoded(NamedTuple):
    """The fields of a `LeanImageOutput` for one image, each as (tokens, ...)."""

    pooler_output: Tensor
    shown: Tensor
    patch_work: Tensor
    cues: Tensor


@dataclass(frozen=True)
class TileEncoder:
    """Lives for one call of `model`, a `LeanIdefics3Model`.

    An accelerator gets all images at once. A CPU gets them one by one, which its cache prefers.
    """

    model: Any
    settings: PruningSettings

    @property
    def tower(self) -> TowerSettings:
        return self.settings.tower or TowerSettings()

    def real_tiles(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> list[Tensor] | None:
        """Each row's tiles, without the all-zero ones that pad it. None if they allow no savings and need none."""
        real, edge = pixel_values.flatten(2).any(2).bool(), self.model.config.vision_config.image_size
        whole = real if pixel_mask is None else pixel_mask.flatten(2).all(2)
        is_real, is_whole = torch.stack([real, whole.to(real)]).cpu().numpy()
        if pixel_values.shape[-2:] == (edge, edge) and is_whole[is_real].all():
            tiles = pixel_values.flatten(0, 1).index_select(0, send(np.flatnonzero(is_real), pixel_values.device))
            return [*tiles.to(self.model.dtype).split(is_real.sum(1).tolist())]
        cause = (
            f"Tower savings need whole tiles of {edge} x {edge} pixels; got {tuple(pixel_values.shape[-2:])} or "
            "a pixel_attention_mask that hides some. Leave the processor's max_image_size as it is."
        )
        if not self.settings.tower_is_optional:
            raise ValueError(cause)
        warnings.warn(f"These images are encoded in full. {cause}", stacklevel=2)
        return None

    def without_savings(self, stock: ModelOutput) -> LeanImageOutput:
        """The stock tower's output, with the record that every token is shown and every patch computed."""
        features, patches = stock.pooler_output, self.model.connector.scale_factor**2
        shown = [part.new_ones(len(part), dtype=torch.bool) for part in features]
        work = [part.new_ones(len(part), patches, dtype=torch.float32) for part in features]
        return LeanImageOutput(**stock, shown=shown, patch_work=work)

    def encode(self, tokens: Tensor, visual: Tensor, by_row: Sequence[Tensor]) -> LeanImageOutput:
        per_tile = self.model.image_seq_len
        require_matching_images(visual, [torch.empty(len(row) * per_tile, 0, device="cpu") for row in by_row])
        rows = read_layouts(tokens, visual, per_tile)
        layouts = [layout for row in rows for layout in row]
        images = torch.cat([*by_row]).split([len(layout.starts) for layout in layouts])
        device, grids = by_row[0].device, [layout.grid for layout in layouts]
        parts = [slice(index, index + 1) for index in range(len(images))] if device.type == "cpu" else [slice(None)]
        retiled = [image for part in parts for image in retile_images(images[part], grids[part], self.tower)]
        needed = self._needed_tokens(retiled, [len(row) for row in rows])
        merges = self.tower.merge_below or self.tower.merge_scenes_below
        anchors = self.model.vision_model.anchors(device) if merges else None
        encoded = [
            image
            for part in parts
            for image in self._encode_images(layouts[part], retiled[part], needed[part], anchors)
        ]
        fields = {name: [getattr(image, name) for image in encoded] for name in Encoded._fields}
        return LeanImageOutput(
            **{name: own for name, own in fields.items() if name != "cues" or self.settings.needs_cues}
        )

    def _needed_tokens(self, images: Sequence[Retiled], per_row: Sequence[int]) -> list[np.ndarray]:
        """For each image, which of its tokens the tower must compute: (tiles, tokens per tile)."""
        per_tile, depth = self.model.image_seq_len, self.model.config.text_config.num_hidden_layers
        needed = []
        for counts in np.split([len(image.tiles) for image in images], np.cumsum(per_row[:-1], dtype=int)):
            if tokens := int(counts.sum()) * per_tile:
                marks = self.settings.needed_tokens(tokens, depth)
                own = np.ones(tokens, dtype=bool) if marks is None else marks.cpu().numpy()
                needed += np.split(own.reshape(-1, per_tile), counts.cumsum()[:-1])
        return needed

    def _encode_images(
        self, layouts: list[TiledImage], images: list[Retiled], needed: list[np.ndarray], anchors: Tensor | None
    ) -> list[Encoded]:
        """Each image's tokens, in the places of the processor's. Those of tiles that were left out are zeros."""
        states = self._run_tower(images, np.concatenate(needed), anchors)
        features = self.model.connector(states.last)
        cues = features.new_zeros(*features.shape[:2], 0)
        if self.settings.needs_cues:
            cues = token_cues(self.model, states.before_last)
        shown = features.new_ones(features.shape[:2], dtype=torch.bool)
        fields = features, shown, by_token(self.model, states.work[..., None])[..., 0], cues
        sizes = np.array([len(layout.starts) for layout in layouts])
        firsts = zip(sizes.cumsum() - sizes, layouts, images, strict=True)
        places = np.concatenate([first + np.array(layout.places(image.grid)) for first, layout, image in firsts])
        return [*map(Encoded, *(_placed(field, places, sizes) for field in fields))]

    def _run_tower(self, images: list[Retiled], needed: np.ndarray, anchors: Tensor | None) -> GroupedStates:
        tower, tiles = self.model.vision_model, torch.cat([image.tiles for image in images])
        own = torch.arange(tower.embeddings.num_patches, device="cpu")
        leaders = (
            own.expand(len(tiles), -1) if anchors is None else self._leaders(images, tiles.detach(), anchors).cpu()
        )
        patches = by_token(self.model, own[None, :, None]).flatten()  # token by token
        wanted = torch.from_numpy(needed).repeat_interleave(len(patches) // needed.shape[1], dim=1)
        leaders = leaders.masked_fill(~wanted[:, patches.argsort()], NOT_COMPUTED)
        at_once = CPU_TILES_AT_ONCE if tiles.device.type == "cpu" else len(tiles)
        parts = map(tower.run_groups, tiles.split(at_once), leaders.split(at_once))
        return GroupedStates(*map(torch.cat, zip(*parts, strict=True)))

    def _leaders(self, images: list[Retiled], tiles: Tensor, anchors: Tensor) -> Tensor:
        """A scene's overview is merged as finely as any, since large objects are recognised from it."""
        marks = [[image.is_scene] * (len(image.tiles) - 1) + [False] for image in images]
        coarse = np.concatenate(marks)[:, None, None]
        tolerance = np.where(coarse, self.tower.merge_scenes_below, self.tower.merge_below).astype(np.float32)
        patches = as_patches(tiles, self.model.vision_model.patch_size)
        return find_leaders(patches, anchors, send(tolerance, tiles.device), send(~coarse, tiles.device))


def by_token(model: Any, values: Tensor) -> Tensor:
    """(tiles, patches, size) as (tiles, tokens, patches per token, size), the way the connector joins patches."""
    joined = model.connector.pixel_shuffle(values.contiguous(), model.connector.scale_factor)
    return joined.unflatten(-1, (-1, values.shape[-1]))


def token_cues(model: Any, before_last: Tensor) -> Tensor:
    """`tower_cues` of the last layer, as means over each token's patches."""
    cues = tower_cues(model.vision_model.encoder.layers[-1], before_last, has_class_token=False)
    return by_token(model, cues).mean(2)


def _placed(values: Tensor, places: np.ndarray, sizes: np.ndarray) -> tuple[Tensor, ...]:
    """Put (tiles, tokens, ...) at `places` among all tiles, and cut that into images of `sizes` tiles."""
    everything = values.new_zeros(int(sizes.sum()), *values.shape[1:])
    tokens = everything.index_copy(0, send(places, values.device), values).flatten(0, 1)
    return tokens.split((sizes * values.shape[1]).tolist())
