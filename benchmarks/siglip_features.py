"""How near a real SigLIP's features stay under tower savings, on tiles that are cut as LLaVA-OneVision cuts them."""

import json
from argparse import ArgumentParser
from pathlib import Path
from statistics import fmean
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate
from transformers import LlavaOnevisionConfig, LlavaOnevisionImageProcessorPil, SiglipVisionModel
from transformers.models.llava_next.modeling_llava_next import unpad_image

from leanvlm.cli.terminal import markdown_table
from leanvlm.models.llava.anyres_encoding import encode_tiles, find_padding, grid_for, retile_anyres, size_of
from leanvlm.models.vision.group_layers import build_group_layers
from leanvlm.models.vision.retiling import joined
from leanvlm.models.vision.tower_settings import TowerSettings
from leanvlm.models.vision.vision_encoder import MediaInput
from leanvlm.processors.media.image_reading import read_image

MOST_TILES = 4  # along a side


def feature_map(
    tower: SiglipVisionModel, config: LlavaOnevisionConfig, image: MediaInput, settings: TowerSettings
) -> tuple[Tensor, float]:
    """The features of the finest view, (1, hidden, rows, columns), and how many patches were computed."""
    image, depth = retile_anyres(image, config, settings), len(tower.encoder.layers)
    states, work = encode_tiles(tower, image.pixels[0], find_padding(image, config), [depth], settings)
    tiles = tower.post_layernorm(states[depth]).mT.unflatten(2, (int(work.shape[1] ** 0.5), -1))
    if len(tiles) > 1:
        tiles = unpad_image(joined(tiles[1:], grid_for(size_of(image), config)), size_of(image))[None]
    return tiles, float(work.sum())


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--towers", nargs="+", required=True, metavar="JSON", help="the settings to compare")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--sample", type=int, default=4, help="the first so many images of each folder")
    arguments = parser.parse_args()
    stock, tower = (SiglipVisionModel.from_pretrained(arguments.model) for _ in range(2))
    build_group_layers(tower)
    tower.load_state_dict(stock.state_dict())
    edge, counts, rows = cast(int, tower.config.image_size), range(1, MOST_TILES + 1), []
    grids = [[edge * down, edge * across] for down in counts for across in counts]
    config = LlavaOnevisionConfig(vision_config=tower.config, image_grid_pinpoints=grids)
    processor = LlavaOnevisionImageProcessorPil(
        size={"height": edge, "width": edge}, image_grid_pinpoints=grids, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    for folder in arguments.folders:
        results: dict[str, list[tuple[float, float]]] = {text: [] for text in arguments.towers}
        for path in sorted(folder.iterdir())[: arguments.sample]:
            inputs = processor([read_image(path)], return_tensors="pt")
            image = MediaInput("image", inputs["pixel_values"], {"image_sizes": inputs["image_sizes"]})
            full, patches = feature_map(tower.eval(), config, image, TowerSettings())
            for text, own in results.items():
                saved, computed = feature_map(tower, config, image, TowerSettings(**json.loads(text)))
                cosine = cosine_similarity(interpolate(saved, full.shape[2:], mode="bilinear"), full).mean()
                own.append((computed / patches, float(cosine)))
        for text, own in results.items():
            shares, cosines = zip(*own, strict=True)
            rows.append([str(folder), text, f"{fmean(shares):.0%}", f"{fmean(cosines):.3f}"])
    print(markdown_table(["Images", "Tower", "Patches computed", "Mean cosine"], rows))


if __name__ == "__main__":
    main()
