"""Reusing encoder outputs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch

from ..lru_cache import LRUCache, Value
from .image_output import LeanImageOutput
from .tower_settings import EncoderSettings
from .vision_encoder import MediaInput, VisionEncoder

CACHE_BYTES = 512 << 20
Store = Callable[[Callable[[], LeanImageOutput]], LeanImageOutput]  # gives a saved output, or makes and saves it


class FeatureCache(LRUCache):
    """One model's outputs for each image, video and clip, by content and settings."""

    def __init__(self, max_bytes: int = CACHE_BYTES) -> None:
        super().__init__(max_bytes)

    @torch.no_grad()
    def encode(
        self, encoder: VisionEncoder, batch: MediaInput, settings: EncoderSettings, store: Store | None = None
    ) -> LeanImageOutput:
        """`encode_batch`, in one call and through `store` if all of `batch` is new.

        Pixels on an accelerator are not looked up: reading them back would take longer than encoding them.
        """
        make = partial(_encode, encoder, batch, settings)
        if not self.max_bytes or not (batch.pixels.is_cpu or store):
            return make()
        items, shared = encoder.split_media(batch), settings._replace(attention_stats=False)
        keys: list[Hashable] = [(item.digest(), shared) for item in items]
        if encoder.are_encoded_together(items, settings):
            keys = [(*keys, *(batch.prompts.placeholders.sum(1).tolist() if batch.prompts else ()))]
        found = {key: entry for key in keys if (entry := self._get(key, settings.attention_stats)) is not None}
        if not found and len({*keys}) == len(keys):
            output = store(make) if store else make()
            counts = encoder.token_counts(items, output)
            for key, entry in zip(keys, _split(output, counts if len(keys) > 1 else [sum(counts)]), strict=True):
                found[key] = self._put(key, entry)
        for key, item in zip(keys, items, strict=False):
            if key not in found:
                output = encoder.encode(item.to(encoder), settings).output
                found[key] = self._put(key, *_split(output, encoder.token_counts([item], output)))
        return LeanImageOutput.concatenate([found[key] for key in keys])

    def _get(self, key: Hashable, with_attention_stats: bool) -> LeanImageOutput | None:
        entry = self.get(key, LeanImageOutput)
        return None if entry is None or (with_attention_stats and "attention_stats" not in entry) else entry

    def _put(self, key: Hashable, entry: LeanImageOutput) -> LeanImageOutput:
        return self.put(key, entry, sum(part.nbytes for parts in entry.values() for part in parts))


class ScopedCache(FeatureCache):
    """A part of `whole`. It shares the limit, and finds only what was put in under an equal `scope`."""

    def __init__(self, whole: LRUCache, scope: Hashable) -> None:
        super().__init__(whole.max_bytes)
        self.whole, self.scope = whole, scope

    def get(self, key: Hashable, kind: type[Value]) -> Value | None:
        return self.whole.get((self.scope, key), kind)

    def put(self, key: Hashable, value: Value, nbytes: int) -> Value:
        return self.whole.put((self.scope, key), value, nbytes)


def _encode(encoder: VisionEncoder, batch: MediaInput, settings: EncoderSettings) -> LeanImageOutput:
    return encoder.encode_batch(batch.to(encoder), settings)


def _split(output: LeanImageOutput, counts: Sequence[int]) -> list[LeanImageOutput]:
    """Copies, since a view would keep the whole batch in memory."""
    fields = {name: values.split(counts) for name, values in output.per_token().items()}
    return [LeanImageOutput(**{name: [own[i].clone()] for name, own in fields.items()}) for i in range(len(counts))]
