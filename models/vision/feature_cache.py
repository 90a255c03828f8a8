"""Reusing encoder outputs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import Lock

import torch

from .image_output import LeanImageOutput
from .tower_settings import EncoderSettings
from .vision_encoder import MediaInput, VisionEncoder

CACHE_BYTES = 512 << 20
Store = Callable[[Callable[[], LeanImageOutput]], LeanImageOutput]  # gives a saved output, or makes and saves it


class FeatureCache:
    """One model's outputs for each image, video and clip, by content and settings. The least recently used go first."""

    def __init__(self, max_bytes: int = CACHE_BYTES) -> None:
        self.max_bytes, self.nbytes, self._lock = max_bytes, 0, Lock()
        self._entries: OrderedDict[Hashable, LeanImageOutput] = OrderedDict()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0

    @torch.no_grad()
    def encode(
        self, encoder: VisionEncoder, batch: MediaInput, settings: EncoderSettings, store: Store | None = None
    ) -> LeanImageOutput:
        """`encode_batch`, in one call and through `store` if all of `batch` is new. `batch` is best on the host."""
        if not self.max_bytes:
            return encoder.encode_batch(batch.to(encoder), settings)
        items, shared = encoder.split_media(batch), settings._replace(attention_stats=False)
        keys: list[Hashable] = [(item.digest(), shared) for item in items]
        if settings.selector is not None:  # it chooses among a row's images together
            keys = [(*keys, *(batch.prompts.placeholders.sum(1).tolist() if batch.prompts else ()))]
        found = {key: entry for key in keys if (entry := self._get(key, settings.attention_stats)) is not None}
        if not found and len({*keys}) == len(keys):
            make = partial(encoder.encode_batch, batch.to(encoder), settings)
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
        with self._lock:
            if key not in self._entries or (with_attention_stats and "attention_stats" not in self._entries[key]):
                return None
            self._entries.move_to_end(key)
            return self._entries[key]

    def _put(self, key: Hashable, entry: LeanImageOutput) -> LeanImageOutput:
        with self._lock:
            if _nbytes(entry) <= self.max_bytes:
                self.nbytes += _nbytes(entry) - _nbytes(self._entries.pop(key, LeanImageOutput()))
                self._entries[key] = entry
            while self.nbytes > self.max_bytes:
                self.nbytes -= _nbytes(self._entries.popitem(last=False)[1])
        return entry


def _split(output: LeanImageOutput, counts: Sequence[int]) -> list[LeanImageOutput]:
    """Copies, since a view would keep the whole batch in memory."""
    fields = {name: values.split(counts) for name, values in output.per_token().items()}
    return [LeanImageOutput(**{name: [own[i].clone()] for name, own in fields.items()}) for i in range(len(counts))]


def _nbytes(entry: LeanImageOutput) -> int:
    return sum(part.nbytes for parts in entry.values() for part in parts)
