"""The images that a prompt's placeholders name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from PIL.Image import Image

from ..models.pruning.methods import Pruning
from ..models.pruning.settings import PruningSettings
from ..processors.image_reading import ImageSource, read_image
from .lexing import IMAGE_NAME


@dataclass(frozen=True)
class PrunedImage:
    """An image with pruning settings of its own. Variants that show it run with them."""

    image: ImageSource
    pruning: Pruning


@dataclass(frozen=True)
class Picture:
    """Equal pixels make equal pictures, whatever their names."""

    digest: bytes
    pixels: Image = field(compare=False)


def check_names(images: Any) -> None:
    if images is not None and not isinstance(images, Mapping):
        raise ValueError(f"images must map names to images, as in {{'a': image}}; got a {type(images).__name__}.")
    for name in images or ():
        if not isinstance(name, str) or not re.fullmatch(IMAGE_NAME, name):
            raise ValueError(f"{name!r} cannot name an image. Use letters, digits, _ . or -.")


def read_operand(operand: ImageSource | PrunedImage, config: Any, default: Any) -> tuple[Picture, PruningSettings]:
    source, pruning = (operand.image, operand.pruning) if isinstance(operand, PrunedImage) else (operand, default)
    image = read_image(source)
    return Picture(sha256(str(image.size).encode() + image.tobytes()).digest(), image), config.pruning_settings(pruning)
