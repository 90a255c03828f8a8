"""Reusing the processor's and the encoder's work on a prompt's images, when only the text after them is new."""

from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from leanvlm.models.lru_cache import LRUCache
from leanvlm.models.vision.image_output import EncoderOutputs
from leanvlm.processors.chat_inputs import Template, dialogue_text
from leanvlm.processors.chat_message import Dialogue, media_in, sources_in

REUSED = {"input_ids", "attention_mask", "mm_encoder_outputs"}


class EncodedStart(NamedTuple):
    """A prompt up to the end of its last image."""

    input_ids: Tensor
    encoded: EncoderOutputs


def cached_inputs(
    processor: ProcessorMixin,
    dialogue: Dialogue,
    template: Template,
    settings: object,
    make: Callable[[], BatchFeature],
    store: LRUCache,
) -> BatchFeature:
    """What `make` gives: the dialogue's inputs, with its images encoded under `settings`.

    A placeholder is a special token, so the text after the last one is tokenized alike whatever stands before it.
    """
    images, placeholder = sources_in(dialogue, "image"), str(getattr(processor, "image_token", ""))
    if not (store.max_bytes and placeholder and images) or len(images) < len(media_in(dialogue)):
        return make()
    start, found, rest = dialogue_text(processor, dialogue, template).rpartition(placeholder)
    rest_ids = processor.tokenizer(placeholder + rest, add_special_tokens=False, return_tensors="pt").input_ids[:, 1:]
    pixels = tuple((image.size, image.mode, sha256(image.tobytes()).digest()) for image in images)
    key = "inputs", start, pixels, processor.image_processor.to_json_string(), settings
    if (known := store.get(key, EncodedStart)) is not None:
        ids = torch.cat([known.input_ids, rest_ids], dim=1)
        return BatchFeature(
            {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_encoder_outputs": known.encoded}
        )
    inputs = make()
    length = inputs["input_ids"].shape[1] - rest_ids.shape[1]
    if found and inputs.keys() <= REUSED and torch.equal(inputs["input_ids"][:, length:], rest_ids):
        encoded = inputs["mm_encoder_outputs"]
        nbytes = sum(tensor.nbytes for output in encoded.values() for tensor in output.per_token().values())
        store.put(key, EncodedStart(inputs["input_ids"][:, :length], encoded), nbytes)
    return inputs
