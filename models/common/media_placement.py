"""Putting the media's features in place of their placeholders, and reporting what became of those tokens."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from torch import Tensor, nn

from ...utils.checks import InputError
from ..decoder.pruned_pass import MediaTokens
from ..pruning.report import RowReport, StageReport
from ..pruning.settings import ResolvedPruning
from ..vision.attention_stats import ProjectorInputs
from ..vision.image_output import (
    EncoderOutputs,
    LeanImageOutput,
    Masks,
    any_of,
    field_in_columns,
    in_columns,
    with_features,
)
from ..vision.tower_settings import EncoderSettings
from ..vision.vision_encoder import MediaInput

Stages = Sequence[tuple[StageReport, ...]] | None  # of each row


class PromptEncoder(Protocol):
    """All that comes before a language model's layers. `PrunedBackbone` is one, and describes the methods."""

    config: Any

    def get_input_embeddings(self) -> nn.Module: ...

    def separate_media(self, inputs: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, MediaInput]]: ...

    def find_media_tokens(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]: ...

    def shown_tokens(self, media: MediaInput, settings: EncoderSettings) -> Tensor | None: ...

    def encode_batch(self, media: MediaInput, settings: EncoderSettings) -> LeanImageOutput: ...

    def find_skipped(self, tokens: Tensor, visual: Tensor, shown: Tensor) -> Tensor: ...

    def project(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class PlacedMedia:
    """A batch as the language model gets it, with all of its tokens."""

    embeddings: Tensor
    tokens: MediaTokens
    pruning: ResolvedPruning  # with this batch's projector inputs
    masks: Masks
    media: EncoderOutputs

    @classmethod
    def of(
        cls,
        encoder: PromptEncoder,
        input_ids: Tensor | None,
        embeddings: Tensor,
        masks: Masks,
        media: EncoderOutputs,
        pruning: ResolvedPruning,
    ) -> Self:
        skipped, seen = None, media.keys() - {"audio"}
        if "image" in media and (shown := _shown(media["image"], pruning)) is not None:
            prompt = embeddings if input_ids is None else input_ids
            skipped = encoder.find_skipped(prompt, masks["image"], in_columns(masks["image"], shown).to(masks["image"]))
        embeddings, deepstack_features = with_features(embeddings, masks, media)
        audio = within_clips(masks["audio"]) if "audio" in media else None
        scored = {kind: media[kind] for kind in media if pruning.encoder.attention_stats and pruning.tokens_for(kind)}
        if (packed := field_in_columns("projector_inputs", masks, scored)) is not None:
            pruning = replace(pruning, projector_inputs=ProjectorInputs.unpacked(packed, encoder.project))
        has_choice = seen or (audio is not None and pruning.audio)
        tokens = MediaTokens(
            visual=any_of(masks[kind] for kind in seen or ["image"]) if has_choice else None,
            prompt=None,
            skipped=skipped,
            audio=audio,
            attention_stats=field_in_columns("attention_stats", masks, scored),
            mrope_offsets=field_in_columns("mrope_offsets", masks, media),
            deepstack_features=deepstack_features,
        )
        return cls(embeddings, tokens, pruning, masks, media)

    def reports(self, depth: int, past: int, stages: Stages, audio_stages: Stages) -> tuple[RowReport, ...]:
        """`past` counts the cached tokens before these."""
        seen = {kind: own for kind, own in self.media.items() if kind != "audio"}
        visual = self.tokens.visual if seen and self.tokens.visual is not None else self.masks["image"] & False
        work, skipped, audio = field_in_columns("patch_work", self.masks, seen), self.tokens.skipped, self.tokens.audio
        reports = []
        for row, mask in enumerate(visual):
            columns, device = mask.nonzero()[:, 0], self.embeddings.device
            report = RowReport((columns + past).to(device), stages[row] if stages else (), depth)
            if work is not None:
                left_out = columns[:0] if skipped is None else columns[skipped[row, columns]]
                report = replace(report, skipped=(left_out + past).to(device), patch_work=work[row, columns].to(device))
            if audio is not None:
                own = RowReport(audio[row].nonzero()[:, 0] + past, audio_stages[row] if audio_stages else (), depth)
                report = replace(report, audio=own)
            reports.append(report)
        return tuple(reports)


def within_clips(audio: Tensor) -> Tensor:
    """A clip's first and last token delimit it, and stay."""
    return audio & audio.roll(1, 1) & audio.roll(-1, 1)


def _shown(images: LeanImageOutput, pruning: ResolvedPruning) -> Sequence[Tensor] | None:
    if images.shown is None and pruning.encoder.tower:
        warnings.warn("The images were encoded in full, so the tower saved nothing. Pass pixel_values.", stacklevel=2)
    if images.shown is not None and not pruning.encoder.tower:
        raise InputError(
            "These images were encoded with tower savings, which this call's settings lack. "
            "Use the same settings for both, or pass pixel_values."
        )
    return images.shown
