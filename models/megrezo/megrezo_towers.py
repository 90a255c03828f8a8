"""Megrez-O's encoders: SigLIP with a resampler for the pieces of images, and Whisper for speech.

None of them computes padding, so no piece or clip depends on its neighbours.
"""

from math import isqrt
from typing import cast

import torch
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from transformers import SiglipVisionConfig, SiglipVisionModel
from transformers.models.siglip.modeling_siglip import SiglipVisionEmbeddings
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from ...processors.grid_choice import Grid
from ..vision.group_encoding import encode_groups
from ..vision.group_layers import build_group_layers
from ..vision.patch_plans import plan_image, with_fewest_patches
from ..vision.tower_settings import TowerSettings
from .configuration_megrezo import MegrezOAudioConfig

HEAD_SIZE = 128  # of the resampler's attention
NORM_EPS = 1e-6


def _cells(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each patch, row by row."""
    index = torch.arange(rows * columns, device=device)
    return index // columns, index % columns


def _run_layers(layers: nn.ModuleList, states: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's output and its input."""
    before_last = states
    for layer in layers:
        before_last, states = states, layer(states, None)
    return states, before_last


class StripEmbeddings(SiglipVisionEmbeddings):
    """A patch takes the learnt position that lies where it does, as if its piece were stretched to a square."""

    def forward(self, strips: Tensor, rows: int, columns: int) -> Tensor:  # type: ignore[override]
        patches = self.patch_embedding(((strips.float() - 127.5) / 127.5).to(self.patch_embedding.weight.dtype))
        positions = self.positions(rows, columns, patches.device)
        return rearrange(patches, "pieces width 1 patches -> pieces patches width") + positions

    def positions(self, rows: int, columns: int, device: torch.device) -> Tensor:
        side, (row, column) = isqrt(self.num_patches), _cells(rows, columns, device)
        return self.position_embedding(side * (side * row // rows) + side * column // columns)


class StripTower(SiglipVisionModel):
    """SigLIP on pieces of one size, each a strip of patches with values from 0 to 255."""

    embeddings: StripEmbeddings

    def __init__(self, config: SiglipVisionConfig, drop_last_layer: bool = False) -> None:
        super().__init__(config)
        self.embeddings = StripEmbeddings(config)
        if drop_last_layer:
            del self.encoder.layers[-1]
        build_group_layers(self)

    def forward(self, strips: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """The output, (pieces, patches, width), and the last layer's input."""
        states, before_last = _run_layers(self.encoder.layers, self.embeddings(strips, rows, columns))
        return self.post_layernorm(states), before_last

    def run_with_savings(
        self, strip: Tensor, rows: int, settings: TowerSettings
    ) -> tuple[Tensor, Tensor, Grid, Tensor]:
        """`forward` for one piece, whose grid may shrink. Also gives that grid, and the patches' work."""
        patch, depth = cast(int, self.config.patch_size), len(self.encoder.layers)
        image = rearrange(strip.float(), "rgb y (rows columns x) -> rgb (rows y) (columns x)", rows=rows, x=patch)
        image = with_fewest_patches(image, patch, settings.detail_loss)
        grid = image.shape[1] // patch, image.shape[2] // patch
        strips = rearrange(image, "rgb (rows y) (columns x) -> 1 rgb y (rows columns x)", y=patch, x=patch)
        group_ids = plan_image(image / 127.5, self.embeddings.positions(*grid, image.device), patch, settings)
        states, work = encode_groups(self.encoder.layers, self.embeddings(strips, *grid), group_ids, (depth - 1, depth))
        return self.post_layernorm(states[depth]), states[depth - 1], grid, work


class CrossAttention(nn.Module):
    """It has the tensors of `nn.MultiheadAttention`, which reads `out_proj` from outside and so cannot be offloaded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_SIZE)
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_stats: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        parts = zip((queries, keys, values), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        queries, keys, values = (
            rearrange(linear(*part), "pieces n (heads size) -> pieces heads n size", heads=self.heads) for part in parts
        )
        mixed = scaled_dot_product_attention(queries.expand(len(keys), -1, -1, -1), keys, values)
        if attention_stats is not None:
            scores = queries.detach().float() @ keys.detach().float().mT * keys.shape[-1] ** -0.5
            attention_stats = scores.softmax(-1).mean(1) @ attention_stats
        return self.out_proj(rearrange(mixed, "pieces heads n size -> pieces n (heads size)")), attention_stats


class Resampler(nn.Module):
    """Learnt queries draw a fixed number of tokens from a piece's patches."""

    def __init__(self, queries: int, tower_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(queries, width))
        self.kv_proj = nn.Linear(tower_width, width, bias=False)
        self.attn = CrossAttention(width)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, NORM_EPS) for _ in range(3))
        self.proj = nn.Parameter(torch.empty(width, width))

    def forward(
        self, patches: Tensor, rows: int, columns: int, attention_stats: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The tokens, (pieces, queries, width). Each also gets the attention-weighted mean of `attention_stats`."""
        values = self.ln_kv(self.kv_proj(patches))
        keys = values + _position_code(rows, columns, values.shape[-1], values.device).to(values.dtype)
        mixed, attention_stats = self.attn(self.ln_q(self.query)[None], keys, values, attention_stats)
        return self.ln_post(mixed) @ self.proj, attention_stats


def _position_code(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """(patches, width): the sines and cosines of the column, then those of the row."""
    speeds = 10000 ** (-4 * torch.arange(width // 4, device=device) / width)
    row, column = (index[:, None] * speeds for index in _cells(rows, columns, device))
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)


class ClipEncoder(WhisperEncoder):
    """Whisper's encoder for clips of any length up to its context. Pairs of its outputs are averaged."""

    config_class = MegrezOAudioConfig

    def run_layers(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """From (clips, mel bins, frames) to the last layer's output, (clips, frames / 2, width), and its input."""
        states = gelu(self.conv2(gelu(self.conv1(mels.to(self.conv1.weight.dtype)))))
        positions = self.embed_positions(torch.arange(states.shape[2], device=states.device))
        states = rearrange(states, "clips width steps -> clips steps width")
        return _run_layers(self.layers, states + positions.to(states.device))

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """The output, (clips, frames / 4, width), and the last layer's input."""
        states, before_last = self.run_layers(mels)
        return self.layer_norm(pair_means(states)), before_last


def pair_means(steps: Tensor) -> Tensor:
    """Of (clips, steps, size). An odd last step is left out."""
    return reduce(steps[:, : steps.shape[1] // 2 * 2], "clips (pairs two) size -> clips pairs size", "mean", two=2)
