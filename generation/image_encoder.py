"""Running the tower once for each distinct image, however many variants show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import BatchFeature

from ..models.common.image_output import PER_TOKEN, LeanImageOutput
from ..models.common.own_processor import input_device
from ..models.pruning.settings import PruningSettings
from .image_operands import Picture

MADE_BY_DECODING = ("attention_mask", "position_ids", "prompt_mask")

Pictures = tuple[Picture, ...]


class Processed(NamedTuple):
    """A processor's output, as `separate_media` parts it."""

    inputs: dict[str, Any]
    media: dict[str, Any]
    visual_tokens: int


class ImageEncoder:
    """Lives for one call. `tokenize` comes first and runs no model, so that a bad prompt costs no work."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor
        self.processed: dict[Pictures, Processed] = {}
        self.encoded: dict[tuple[Pictures, Any], Any] = {}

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
        inputs, media = self.model.model.separate_media(batch)
        ids, types = inputs["input_ids"], inputs.get("mm_token_type_ids")
        visual = self.model.model.find_image_tokens(ids, None) if types is None else types
        self.processed.setdefault(pictures, Processed(inputs, media, int(visual.count_nonzero())))
        return {
            name: values[0].tolist()
            for name, values in inputs.items()
            if name not in MADE_BY_DECODING and torch.is_tensor(values) and values.shape == ids.shape
        }

    def encode(self, pictures: Pictures, settings: PruningSettings) -> Any:
        """The tower's output for a variant. One made with cues serves settings that need none, so ask for it first."""
        depth = self.model.config.text_config.num_hidden_layers
        is_joint = settings.needed_tokens(self.processed[pictures].visual_tokens, depth) is not None
        if len(pictures) > 1 and not is_joint and self._are_cut_as_alone(pictures):
            return joined([self.encode((picture,), settings) for picture in pictures])
        key = pictures, settings if is_joint else (settings.tower, settings.changes_tower)
        if key not in self.encoded:
            inputs, media = (self._on_device(part) for part in self.processed[pictures][:2])
            self.encoded[key] = joined([self.model.model.encode_media(inputs, media, settings)["image"]])
        return self.encoded[key]

    def _are_cut_as_alone(self, pictures: Pictures) -> bool:
        """A processor may give an image fewer tokens when it has company."""
        for picture in pictures:
            if (picture,) not in self.processed:
                self.tokenize(self.framed_mark, (picture,))
        alone = sum(self.processed[picture,].visual_tokens for picture in pictures)
        return alone == self.processed[pictures].visual_tokens

    def _on_device(self, values: dict[str, Any]) -> dict[str, Any]:
        return dict(BatchFeature(values).to(device=input_device(self.model), dtype=self.model.dtype))


def joined(outputs: Sequence[Any]) -> LeanImageOutput:
    """The per-token fields of several tower outputs, one after the other."""
    names = [name for name in PER_TOKEN if all(output.get(name) is not None for output in outputs)]
    return LeanImageOutput(**{name: [part for output in outputs for part in output[name]] for name in names})
