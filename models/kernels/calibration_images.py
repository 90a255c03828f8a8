"""Generated images on which to measure the range of a vision encoder's activations."""

from random import Random
from string import ascii_letters, digits

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch import Tensor

EDGE = 512
CHARACTERS = ascii_letters + digits + ".,:-" + " " * 12
LEAVES, GRAIN = 1500, 0.04


def calibration_tiles(edge: int) -> Tensor:
    """A page, a scene and a chart, as (3, channels, edge, edge) from -1 to 1. They are the same in every run."""
    random = Random(0)
    images = [np.array(make(random).resize((edge, edge))) for make in (_page, _scene, _chart)]
    tiles = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    tiles[1] += GRAIN * torch.randn(tiles[1].shape, generator=torch.Generator().manual_seed(0))
    return tiles.clamp(-1, 1)


def _page(random: Random) -> Image.Image:
    image, top = Image.new("RGB", (EDGE, EDGE), "white"), 90
    for size in (44, 32, 26, 22, 22, 22, 18, 18, 18, 14, 14, 14, 11, 11):
        _write(image, (50, top), size, 80, "black", random)
        top += size * 7 // 5
    return image


def _scene(random: Random) -> Image.Image:
    """Discs of all sizes that hide each other have the statistics of photos (Lee et al., IJCV 2001)."""
    image = Image.new("RGB", (EDGE, EDGE), "gray")
    for index in range(LEAVES):
        radius, centre = EDGE / 2 / (1 + index) ** 0.6, (random.randrange(EDGE), random.randrange(EDGE))
        ImageDraw.Draw(image).circle(centre, radius, _color(random))
    half = 0, 0, EDGE, EDGE // 2
    image.paste(image.crop(half).filter(ImageFilter.GaussianBlur(4)), half)
    return image


def _chart(random: Random) -> Image.Image:
    image = Image.new("RGB", (EDGE, EDGE), "whitesmoke")
    ImageDraw.Draw(image).rectangle((0, 0, EDGE, 130), "black")
    _write(image, (20, 40), 48, 20, "white", random)
    for top in range(160, EDGE - 40, 70):
        ImageDraw.Draw(image).rectangle((130, top, random.randrange(160, EDGE), top + 44), _color(random))
        _write(image, (10, top), 30, 6, "dimgray", random)
    return image


def _write(image: Image.Image, place: tuple[int, int], size: int, length: int, color: str, random: Random) -> None:
    ImageDraw.Draw(image).text(
        place, "".join(random.choices(CHARACTERS, k=length)), color, ImageFont.load_default(size)
    )


def _color(random: Random) -> tuple[int, ...]:
    level = random.randrange(256)
    return tuple((level + random.randrange(256)) // 2 for _ in "RGB")
