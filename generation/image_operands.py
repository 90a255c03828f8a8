"""The images that a prompt's placeholders name, and their features."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import torch
from PIL.Image import Image
from transformers import PreTrainedConfig, PreTrainedModel

from ..models.pruning.methods import Pruning
from ..models.pruning.settings import PruningSettings
from ..models.vision.feature_cache import FeatureCache
from ..models.vision.image_output import LeanImageOutput
from ..models.vision.vision_encoder import MediaInput
from ..processors.media.image_reading import ImageSource, read_image
from ..utils.checks import InputError
from .lexing import IMAGE_NAME


@dataclass(frozen=True)
class PrunedImage:
    """An image with its own pruning settings, which apply to the variants that contain it."""

    image: ImageSource
    pruning: Pruning


@dataclass(frozen=True)
class Picture:
    """A decoded image that is compared and hashed by its pixels."""

    digest: bytes
    pixels: Image = field(compare=False)


def check_names(images: object) -> None:
    if images is not None and not isinstance(images, Mapping):
        raise InputError(f"images must map names to images, as in {{'a': image}}; got a {type(images).__name__}.")
    for name in images or ():
        if not isinstance(name, str) or not re.fullmatch(IMAGE_NAME, name):
            raise InputError(f"{name!r} cannot name an image. Use letters, digits, _ . or -.")


def read_operand(
    operand: ImageSource | PrunedImage, config: PreTrainedConfig, default: Pruning | None
) -> tuple[Picture, PruningSettings]:
    source, pruning = (operand.image, operand.pruning) if isinstance(operand, PrunedImage) else (operand, default)
    image = read_image(source)
    return Picture(sha256(str(image.size).encode() + image.tobytes()).digest(), image), config.pruning_settings(pruning)


MADE_BY_DECODING = ("attention_mask", "position_ids", "prompt_mask")

Pictures = tuple[Picture, ...]


class ImageEncoder:
    """Lives for one call. `tokenize` comes first and runs no model, so that a bad prompt costs no work."""

    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        self.model, self.processor, self.cache = model, processor, FeatureCache()
        self.processed: dict[Pictures, MediaInput] = {}

    @property
    def backbone(self) -> Any:
        return self.model.model

    @property
    def framed_mark(self) -> str:
        """What stands for an image in plain text. Some models leave its frame to the chat template."""
        return self._frame("start") + self.processor.image_token + self._frame("end")

    def _frame(self, side: str) -> str:
        token = getattr(self.model.config, f"vision_{side}_token_id", None)
        return "" if token is None else self.processor.tokenizer.convert_ids_to_tokens(token) or ""

    def tokenize(self, text: str, pictures: Pictures) -> dict[str, list[int]]:
        """`input_ids`, and whatever else the processor gives for each token."""
        images = [[picture.pixels for picture in pictures]]
        batch = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        inputs, media = self.backbone.separate_media(batch)
        ids, self.processed[pictures] = inputs["input_ids"], media["image"]
        return {
            name: values[0].tolist()
            for name, values in inputs.items()
            if name not in MADE_BY_DECODING and torch.is_tensor(values) and values.shape == ids.shape
        }

    def encode(self, pictures: Pictures, settings: PruningSettings) -> LeanImageOutput:
        """An output with attention statistics also serves settings that need none, so ask for it first."""
        encoder = self.model.config.resolve_pruning(settings).encoder
        return self.cache.encode(self.backbone, self.processed[pictures], encoder)
