"""A prompt that is shortened before the language model, which then needs to know nothing of pruning."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...utils.checks import InputError
from ..decoder.batch_layout import mrope_position_ids
from ..pruning.budget import BEFORE_LAYERS
from ..pruning.methods import Pruning
from ..pruning.report import RowReport
from ..pruning.rows import find_rows, first_layer_length
from ..pruning.settings import ResolvedPruning
from ..pruning.stages import LayerStates, shorten
from ..vision.attention_stats import ProjectorInputs
from ..vision.image_output import any_of, in_columns
from .media_placement import PlacedMedia, PromptEncoder, within_clips


class ShortPrompt(NamedTuple):
    embeddings: Tensor  # (tokens, hidden)
    positions: Tensor  # (tokens,), or with mRoPE (3, tokens). The answer goes on after the largest
    deepstack_features: Tensor | None  # (tokens, layers * hidden), to add after each of the first layers
    media_end: int  # how many of the tokens come up to the last medium's last
    report: RowReport


@torch.no_grad()
def shorten_prompt(encoder: PromptEncoder, inputs: Mapping[str, Any], pruning: Pruning | None = None) -> ShortPrompt:
    """Encode one prompt's media, and leave out and merge its tokens as the settings say.

    Args:
        encoder: A pruned model's `model`.
        inputs: The processor's output for one row, on the model's device. Its media may be `mm_encoder_outputs`.
        pruning: By default the config's. A method that chooses between layers is refused.
    """
    rest, media = encoder.separate_media(inputs)
    resolved, depth = _resolved(encoder, rest, pruning, *media, *rest.get("mm_encoder_outputs", ()))
    encoded = {kind: encoder.encode_batch(own, resolved.encoder_for(kind)) for kind, own in media.items()}
    ids, embeddings = rest["input_ids"].cpu(), encoder.get_input_embeddings()(rest["input_ids"])
    masks = {kind: own.cpu() for kind, own in encoder.find_media_tokens(rest | {"input_ids": ids}).items()}
    placed = PlacedMedia.of(encoder, ids, embeddings, masks, rest.get("mm_encoder_outputs") or encoded, resolved)
    tokens, real = placed.tokens, torch.ones_like(masks["image"])
    counted = torch.arange(ids.shape[1], device=real.device)[None]
    rows, states = find_rows(
        placed.pruning,
        depth,
        placed.embeddings,
        real=real,
        visual=~real if tokens.visual is None else tokens.visual,
        prompt=real,
        positions=counted,
        past=0,
        skipped=tokens.skipped,
        audio=tokens.audio,
    )
    if rows.has_stage(BEFORE_LAYERS):
        stats = None if tokens.attention_stats is None else rows.of_live_tokens(tokens.attention_stats)
        states, rows = shorten(resolved.settings, BEFORE_LAYERS, rows, LayerStates(states, attention_stats=stats))
    columns, positions = rows.columns.values[0], rows.positions[0]
    if tokens.mrope_offsets is not None:
        positions = mrope_position_ids(counted.to(columns.device), tokens.mrope_offsets)[:, 0, columns]
    deepstack = None if tokens.deepstack_features is None else rows.of_live_tokens(tokens.deepstack_features)[0]
    media_end = len(columns) - ids.shape[1] + int((any_of(masks.values()) * (counted + 1)).max())
    stages, *audio_stages = (group.reports for group in rows.groups)
    (report,) = placed.reports(depth, 0, stages, next(iter(audio_stages), None))
    return ShortPrompt(states[0], positions, deepstack, media_end, report)


@torch.no_grad()
def shortened_length(encoder: PromptEncoder, inputs: Mapping[str, Any], pruning: Pruning | None = None) -> int:
    """How many tokens `shorten_prompt` will give. It reads the pixels, and runs no layer of the encoder."""
    rest, media = encoder.separate_media(inputs)
    encoded = rest.get("mm_encoder_outputs") or {}
    resolved, depth = _resolved(encoder, rest, pruning, *media, *encoded)
    masks = encoder.find_media_tokens(rest)
    shown = encoded["image"].shown if "image" in encoded else None
    if "image" in media and (planned := encoder.shown_tokens(media["image"], resolved.encoder)) is not None:
        shown = [planned]
    skipped = audio = torch.zeros_like(masks["image"])
    if shown is not None:
        skipped = encoder.find_skipped(rest["input_ids"], masks["image"], in_columns(masks["image"], shown))
    if "audio" in masks:
        audio = within_clips(masks["audio"])
    visual = any_of(own for kind, own in masks.items() if kind != "audio")
    visual_row, skipped_row, audio_row = torch.cat([visual, skipped, audio]).long().cpu().numpy()
    return first_layer_length(resolved, depth, visual=visual_row, skipped=skipped_row, audio=audio_row)


@torch.no_grad()
def shorten_images(
    pruning: ResolvedPruning,
    depth: int,
    features: Tensor,
    attention_stats: Tensor | None,
    projector_inputs: Tensor | None,
    project: Callable[[Tensor], Tensor],
) -> Tensor:
    """The tokens that stay of each image if it has a budget of its own. All tensors are (images, tokens, ...).

    The method must choose before the first layer, and without the question.
    """
    states, stats, packed = (  # each gets a token of text, since a prompt's last one always stays
        None if one is None else pad(one, (0, 0, 0, 1)) for one in (features, attention_stats, projector_inputs)
    )
    assert states is not None
    positions = torch.arange(states.shape[1], device="cpu").expand(len(states), -1)
    real, visual = positions >= 0, positions < features.shape[1]
    pruning = replace(
        pruning,
        has_reports=False,
        projector_inputs=None if packed is None else ProjectorInputs.unpacked(packed, project),
    )
    rows, states = find_rows(pruning, depth, states, real=real, visual=visual, prompt=real, positions=positions, past=0)
    if rows.has_stage(BEFORE_LAYERS):
        states, _ = shorten(pruning.settings, BEFORE_LAYERS, rows, LayerStates(states, attention_stats=stats))
    return states[:, :-1]


def _resolved(
    encoder: PromptEncoder, text: Mapping[str, Any], pruning: Pruning | None, *kinds: str
) -> tuple[ResolvedPruning, int]:
    """The settings, and the language model's depth."""
    resolved, depth = encoder.config.resolve_pruning(pruning), encoder.config.text_config.num_hidden_layers
    if len(text["input_ids"]) != 1 or not text.get("attention_mask", torch.ones(1)).all():
        raise InputError("Prompts are shortened one by one. Give the processor's output for one row, without padding.")
    if any(resolved.chooses_between_layers(kind, depth) for kind in kinds):
        raise InputError(
            f"Method {resolved.settings.method!r} chooses between the language model's layers, so the prompt cannot be "
            "shortened before them. Use tower savings, 'visionzip' or 'divprune'."
        )
    return resolved, depth
