"""From the processor's tiles to image features, with less work in the tower."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.image_output import LeanImageOutput, require_matching_images
from ..common.tower_cues import tower_cues
from ..pruning.patch_groups import as_patches, find_leaders
from ..pruning.retiling import Retiled, retile
from ..pruning.settings import PruningSettings
from ..pruning.tower_settings import TowerSettings
from .merging_tower import NOT_COMPUTED, GroupedStates
from .tile_layout import TiledImage, read_layout

TILES_AT_ONCE = 3  # with more, a CPU loses a tenth of the time to fetching fresh memory


class Encoded(NamedTuple):
    """The fields of a `LeanImageOutput` for some tiles, each as (tiles, tokens per tile, ...)."""

    pooler_output: Tensor
    shown: Tensor
    patch_work: Tensor
    cues: Tensor


@dataclass(frozen=True)
class TileEncoder:
    """Lives for one call of `model`, a `LeanIdefics3Model`. Images go one by one, so none depends on its neighbours."""

    model: Any
    settings: PruningSettings

    @property
    def tower(self) -> TowerSettings:
        return self.settings.tower or TowerSettings()

    def encode(self, tokens: Tensor, visual: Tensor, pixel_values: Tensor, pixel_mask: Tensor | None) -> Any:
        tiles = self._real_tiles(pixel_values, pixel_mask)
        per_tile = self.model.image_seq_len
        require_matching_images(visual, [torch.empty(len(row) * per_tile, 0) for row in tiles])
        by_row = torch.cat(tiles).split((visual.sum(1) // per_tile).tolist())
        merges = self.tower.merge_below or self.tower.merge_scenes_below
        anchors = self.model.vision_model.anchors(pixel_values.device) if merges else None
        images = [
            image
            for ids, marks, row in zip(tokens, visual, by_row, strict=True)
            if len(row)
            for image in self._encode_row(read_layout(ids, marks, per_tile), row, anchors)
        ]
        fields = {name: [getattr(image, name).flatten(0, 1) for image in images] for name in Encoded._fields}
        return LeanImageOutput(
            **{name: parts for name, parts in fields.items() if name != "cues" or self.settings.needs_cues}
        )

    def _real_tiles(self, pixel_values: Tensor, pixel_mask: Tensor | None) -> list[Tensor]:
        """Each row's tiles, without the all-zero ones that pad it."""
        real, edge = pixel_values.flatten(2).any(2), self.model.config.vision_config.image_size
        if pixel_values.shape[-2:] != (edge, edge) or not (pixel_mask is None or pixel_mask[real].all()):
            raise ValueError(
                f"Tower savings need whole tiles of {edge} x {edge} pixels; got {tuple(pixel_values.shape[-2:])} or "
                "a pixel_attention_mask that hides some. Leave the processor's max_image_size as it is."
            )
        return [row[marks].to(self.model.dtype) for row, marks in zip(pixel_values, real, strict=True)]

    def _encode_row(self, layouts: list[TiledImage], tiles: Tensor, anchors: Tensor | None) -> list[Encoded]:
        per_tile = self.model.image_seq_len
        parts = tiles.split([len(layout.starts) for layout in layouts])
        retiled = [retile(part, layout.grid, self.tower) for layout, part in zip(layouts, parts, strict=True)]
        counts = [len(image.tiles) for image in retiled]
        needed = self.settings.needed_tokens(sum(counts) * per_tile, self.model.config.text_config.num_hidden_layers)
        needs = [None] * len(counts) if needed is None else needed.view(-1, per_tile).split(counts)
        images = []
        for layout, image, need in zip(layouts, retiled, needs, strict=True):
            encoded = self._encode_tiles(image, anchors, need)
            places = layout.places(image.grid)
            images.append(Encoded(*(_placed(field, places, len(layout.starts)) for field in encoded)))
        return images

    def _encode_tiles(self, image: Retiled, anchors: Tensor | None, needed: Tensor | None) -> Encoded:
        states = self._run_tower(image, anchors, needed)
        features = self.model.connector(states.last)
        cues = features.new_zeros(*features.shape[:2], 0)
        if self.settings.needs_cues:
            cues = token_cues(self.model, states.before_last)
        shown = features.new_ones(features.shape[:2], dtype=torch.bool)
        return Encoded(features, shown, by_token(self.model, states.work[..., None])[..., 0], cues)

    def _run_tower(self, image: Retiled, anchors: Tensor | None, needed: Tensor | None) -> GroupedStates:
        tower, tiles = self.model.vision_model, image.tiles
        own = torch.arange(tower.embeddings.num_patches, device=tiles.device).repeat(len(tiles), 1)
        leaders = own
        if anchors is not None:
            leaders = self._leaders(as_patches(tiles.detach(), tower.patch_size), anchors, image.is_scene)
        if needed is not None:
            patches = by_token(self.model, own[:1, :, None]).flatten()  # token by token
            wanted = needed.to(tiles.device).repeat_interleave(len(patches) // needed.shape[1], dim=1)
            leaders = leaders.masked_fill(~wanted[:, patches.argsort()], NOT_COMPUTED)
        parts = map(tower.run_groups, tiles.split(TILES_AT_ONCE), leaders.split(TILES_AT_ONCE))
        return GroupedStates(*map(torch.cat, zip(*parts, strict=True)))

    def _leaders(self, patches: Tensor, anchors: Tensor, is_scene: bool) -> Tensor:
        """A scene's overview is merged as finely as any, since large objects are recognised from it."""
        if not is_scene:
            return find_leaders(patches, anchors, self.tower.merge_below)
        coarse = find_leaders(patches[:-1], anchors, self.tower.merge_scenes_below, spare_marks=False)
        return torch.cat([coarse, find_leaders(patches[-1:], anchors, self.tower.merge_below)])


def by_token(model: Any, values: Tensor) -> Tensor:
    """(tiles, patches, size) as (tiles, tokens, patches per token, size), the way the connector joins patches."""
    joined = model.connector.pixel_shuffle(values.contiguous(), model.connector.scale_factor)
    return joined.unflatten(-1, (-1, values.shape[-1]))


def token_cues(model: Any, before_last: Tensor) -> Tensor:
    """`tower_cues` of the last layer, as means over each token's patches."""
    cues = tower_cues(model.vision_model.encoder.layers[-1], before_last, has_class_token=False)
    return by_token(model, cues).mean(2)


def _placed(values: Tensor, places: list[int], tiles: int) -> Tensor:
    return values.new_zeros(tiles, *values.shape[1:]).index_copy(0, torch.tensor(places, device=values.device), values)
