"""The forward pass that all families share: put image features in their tokens, prune, and line the results up."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MultimodalBaseModelOutputWithPast, MultimodalCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from ...utils.checks import InputError
from ..batching import on_host
from ..decoder.pruned_cache import cached_tokens
from ..decoder.pruning_decoder import embed
from ..pruning.methods import Pruning
from ..pruning.report import RowReport
from ..pruning.settings import ResolvedPruning
from ..vision.image_output import (
    EncoderOutputs,
    LeanImageOutput,
    Masks,
    MediaMismatchError,
    require_matching_images,
)
from ..vision.vision_encoder import MediaInput, Prompts, VisionEncoder
from .configuration_pruned import PrunedConfigMixin
from .media_placement import PlacedMedia
from .pruned_loss import LabelledBatch, Targets, at_logits, token_numbers

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
BARE_EMBEDDINGS = (
    "inputs_embeds came without images, so nothing is pruned. To prune, leave the image tokens' "
    "embeddings in place and pass the images or mm_encoder_outputs."
)
PLANNED_BY = ("attention_mask", "position_ids")  # beside the ids, what a single row is planned by on the host
ModelInputs = dict[str, Any]  # keywords of `forward` or `generate`


@dataclass
class LeanModelOutput(MultimodalBaseModelOutputWithPast):
    """After pruning, `kept_mask` (batch, length) marks the positions that have an output. The others hold zeros."""

    kept_mask: Tensor | None = None
    pruning: tuple[RowReport, ...] | None = None


@dataclass
class LeanCausalLMOutput(MultimodalCausalLMOutputWithPast):
    pruning: tuple[RowReport, ...] | None = None


class PrunedBackbone(VisionEncoder):
    """A vision encoder and a pruning language model, without a head.

    A family adds `get_image_features` and `image_options`. One whose videos have a placeholder of their own also adds
    `get_video_features` and `video_options`.
    """

    config_class: type[PrunedConfigMixin]
    kinds: ClassVar[tuple[str, ...]] = ("image",)  # of the media that come as pixels
    image_options: ClassVar[tuple[str, ...]] = ()  # keywords of `forward` that are meant for `get_image_features`
    video_options: ClassVar[tuple[str, ...]] = ()
    unread_inputs: ClassVar[tuple[str, ...]] = ()  # what the processor gives and the token ids tell as well

    def init_config(self, config: PreTrainedConfig) -> None:
        """In place of the stock `__init__`, which would build a second language model."""
        PreTrainedModel.__init__(self, self.config_class.from_stock(config))
        self.config.resolve_pruning()

    def find_image_tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, kind: str = "image") -> Tensor:
        """The placeholders, (batch, length). Separators between tiles are not among them."""
        token_id = getattr(self.config, f"{kind}_token_id")
        if input_ids is not None:
            return input_ids == token_id
        embeddings = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        placeholder = self.get_input_embeddings()(torch.full((), token_id, device=embeddings.device))
        return (embeddings == placeholder.to(embeddings.device)).all(-1)

    def find_placeholders(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, prompt_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`find_image_tokens` for each of `kinds`."""
        masks = {kind: self.find_image_tokens(input_ids, inputs_embeds, kind) for kind in self.kinds}
        return {kind: within_prompt(own, prompt_mask) for kind, own in masks.items()}

    def find_media_tokens(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The placeholders of each kind of media among the keywords of `forward`, (batch, length)."""
        return self.find_placeholders(inputs.get("input_ids"), inputs.get("inputs_embeds"))

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: Pruning, pixel_values: Tensor, **options: object
    ) -> LeanImageOutput:
        """`encode_batch` for a processor's output. Pass the result on as `mm_encoder_outputs={"image": result}`.

        Args:
            tokens: The prompts' ids, or their embeddings.
            visual: A mask of their image tokens, (batch, length).
        """
        pruning = self.config.resolve_pruning(settings)
        media = MediaInput("image", pixel_values, options, prompts=Prompts(tokens, visual), graphs=pruning.graphs)
        return self.encode_batch(media, pruning.encoder)

    def encode_videos(
        self, tokens: Tensor, visual: Tensor, settings: Pruning, pixel_values: Tensor, **options: object
    ) -> LeanImageOutput:
        """As `encode_images`, for `mm_encoder_outputs={"video": result}`."""
        media = MediaInput("video", pixel_values, options)
        return self.encode_batch(media, self.config.resolve_pruning(settings).encoder)

    def _pop_media(self, inputs: ModelInputs) -> Iterator[tuple[str, Tensor | None, ModelInputs]]:
        """Take each kind's pixels and options out of `inputs`."""
        options = {name: inputs.pop(name, None) for name in {*self.image_options, *self.video_options}}
        for kind in self.kinds:
            pixels, names = inputs.pop(PIXELS[kind], None), getattr(self, f"{kind}_options")
            yield kind, pixels if has_pixels(pixels) else None, {name: options[name] for name in names}

    def take_media(
        self, inputs: ModelInputs, tokens: Tensor, masks: Masks, pruning: ResolvedPruning, **wanted: object
    ) -> EncoderOutputs:
        """Take the pixels, their options and `mm_encoder_outputs` out of `inputs`, and give the media encoded."""
        encoded = {kind: one for kind, one in (inputs.pop("mm_encoder_outputs", None) or {}).items() if one is not None}
        for kind, pixels, options in self._pop_media(inputs):
            if pixels is not None:
                if kind in encoded:
                    raise InputError(f"Pass either {PIXELS[kind]} or mm_encoder_outputs, not both.")
                encode = self.encode_images if kind == "image" else self.encode_videos
                encoded[kind] = encode(tokens, masks[kind], pruning, pixels, **options, **wanted)
            if kind in encoded:
                encoded[kind] = self.complete(kind, encoded[kind], options)
        return encoded

    def separate_media(self, inputs: Mapping[str, object]) -> tuple[ModelInputs, dict[str, MediaInput]]:
        """A processor's output in two parts: the language model's, and the encoders' for each kind of media."""
        rest: ModelInputs = {name: value for name, value in inputs.items() if name not in self.unread_inputs}
        ids, masks = rest["input_ids"], self.find_placeholders(rest["input_ids"], None)
        media = [MediaInput(kind, pixels, own) for kind, pixels, own in self._pop_media(rest) if pixels is not None]
        return rest, {one.kind: replace(one, prompts=Prompts(ids, masks[one.kind])) for one in media}

    def encode_media(self, inputs: object, media: Mapping[str, MediaInput], settings: Pruning | None) -> EncoderOutputs:
        """The `mm_encoder_outputs` for the two parts that `separate_media` gives."""
        pruning = self.config.resolve_pruning(settings)
        return {kind: self.encode_batch(own, pruning.encoder_for(kind)) for kind, own in media.items()}

    def find_skipped(self, tokens: Tensor, visual: Tensor, shown: Tensor) -> Tensor:
        """Mark the image tokens that are not `shown`, and the text that only announces them."""
        return visual & ~shown

    def project(self, states: Tensor) -> Tensor:
        """The features for states of the vision encoder. A family that gives `projector_inputs` has it."""
        raise NotImplementedError

    def pruned_forward(
        self,
        *,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        pruning: Pruning | None = None,
        prompt_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> LeanModelOutput:
        resolved = self.config.resolve_pruning(pruning)
        kwargs = {name: value for name, value in kwargs.items() if name not in self.unread_inputs}
        wanted = {name: kwargs[name] for name in ("output_attentions", "output_hidden_states") if name in kwargs}
        embeddings = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        device = embeddings.device
        if input_ids is not None and len(input_ids) == 1 and has_media(kwargs) and resolved.settings.prunes:
            planned = {name: kwargs[name] for name in PLANNED_BY if isinstance(kwargs.get(name), Tensor)}
            input_ids, prompt_mask, *copies = on_host(input_ids, prompt_mask, *planned.values())
            kwargs, device = kwargs | dict(zip(planned, copies, strict=True)), torch.device("cpu")
        masks = self.find_placeholders(input_ids, inputs_embeds, prompt_mask)
        masks = {kind: own.to(device) for kind, own in masks.items()}
        media = self.take_media(kwargs, embeddings if input_ids is None else input_ids, masks, resolved, **wanted)
        return self.run_decoder(input_ids, embeddings, masks, media, resolved, cache, prompt_mask=prompt_mask, **kwargs)

    def run_decoder(
        self,
        input_ids: Tensor | None,
        embeddings: Tensor,
        masks: Masks,
        media: EncoderOutputs,
        pruning: ResolvedPruning,
        cache: Cache | None,
        output_pruning: bool = False,
        **kwargs: object,
    ) -> LeanModelOutput:
        """Put the media's features in place of their placeholders, and run the language model."""
        if pruning.settings.prunes and (cache is None or embeddings.shape[1] > 1):  # a generated placeholder is text
            for kind in masks.keys() - media.keys():
                require_matching_images(masks[kind], [], kind)
            if input_ids is None and not media:
                warnings.warn(BARE_EMBEDDINGS, stacklevel=2)
        if media and not output_pruning:
            pruning = replace(pruning, has_reports=False)
        placed = PlacedMedia.of(self, input_ids, embeddings, masks, media, pruning)
        past = cached_tokens(cache) if output_pruning else 0
        outputs = self.get_decoder()(
            inputs_embeds=placed.embeddings,
            cache=cache,
            visual_mask=placed.tokens.visual,
            pruning=placed.pruning,
            skipped_mask=placed.tokens.skipped,
            attention_stats=placed.tokens.attention_stats,
            audio_mask=placed.tokens.audio,
            mrope_offsets=placed.tokens.mrope_offsets,
            deepstack_features=placed.tokens.deepstack_features,
            return_dict=True,
            **kwargs,
        )
        depth, stages = self.config.text_config.num_hidden_layers, map(outputs.get, ("stages", "audio_stages"))
        return LeanModelOutput(
            **{name: value for name, value in outputs.items() if name not in ("stages", "audio_stages")},
            **{f"{kind}_outputs": own for kind, own in media.items()},
            pruning=placed.reports(depth, past, *stages) if output_pruning else None,
        )


class PrunedHead(PreTrainedModel):
    """`self.model`, a `PrunedBackbone`, followed by `self.lm_head`."""

    config_class: type[PrunedConfigMixin]
    model: PrunedBackbone
    generate: Callable[..., Any]
    closing_tokens: ClassVar[int] = 0  # how many tokens the processor writes after an image's last one

    def build(self, config: PreTrainedConfig, backbone_class: type[PrunedBackbone]) -> None:
        """In place of the stock `__init__`, which would build a second backbone."""
        PreTrainedModel.__init__(self, self.config_class.from_stock(config))
        self.model = backbone_class(self.config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    def pruned_forward(
        self, *, logits_to_keep: int | Tensor = 0, prompt_mask: Tensor | None = None, **inputs: Any
    ) -> LeanCausalLMOutput:
        targets = Targets(**{name: inputs.pop(name) for name in Targets._fields if name in inputs})
        trains = targets.num_items_in_batch is not None or (self.training and torch.is_grad_enabled())
        if targets.are_given or (trains and prompt_mask is None):
            outputs = self._run_labelled(self._labelled_batch(inputs, targets, logits_to_keep, prompt_mask), inputs)
        else:
            outputs = self.model(**inputs, prompt_mask=prompt_mask, return_dict=True)
        if isinstance(logits_to_keep, Tensor):
            logits_to_keep = logits_to_keep.to(outputs.last_hidden_state.device)
        kept = None if outputs.kept_mask is None else at_logits(outputs.kept_mask, logits_to_keep)
        logits = self._logits(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep), kept)
        return LeanCausalLMOutput(
            loss=targets.loss(self.loss_function, logits, kept) if targets.are_given else None,
            logits=logits,
            **{name: value for name, value in outputs.items() if name not in ("last_hidden_state", "kept_mask")},
        )

    def _labelled_batch(
        self, inputs: ModelInputs, targets: Targets, logits_to_keep: int | Tensor, prompt_mask: Tensor | None
    ) -> LabelledBatch:
        media = {kind: within_prompt(mask, prompt_mask) for kind, mask in self.model.find_media_tokens(inputs).items()}
        like = media["image"]
        return LabelledBatch(
            targets.labelled_tokens(like, logits_to_keep),
            media,
            token_numbers(inputs.get("attention_mask"), like),
            self.closing_tokens,
            self.config.resolve_pruning(inputs.get("pruning")),
            None if prompt_mask is None else prompt_mask.to(like.device, torch.bool),
        )

    def _run_labelled(self, batch: LabelledBatch, inputs: ModelInputs) -> LeanModelOutput:
        """A labelled image token is an image's if the images need it. Else it is an answer's text, as in `generate`."""
        try:
            outputs = self.model(**inputs, prompt_mask=batch.prompt(), return_dict=True)
        except MediaMismatchError:
            media = batch.media_outside_answers() if batch.labelled else batch.media
            if all(torch.equal(mask, batch.media[kind]) for kind, mask in media.items()):
                raise
            batch = replace(batch, media=media)
            outputs = self.model(**inputs, prompt_mask=batch.prompt(), return_dict=True)
        batch.warn_if_unlike_generate()
        return outputs

    def _logits(self, states: Tensor, kept: Tensor | None) -> Tensor:
        if kept is None:
            return self.lm_head(states)
        if states.shape[1] == 1:  # finding the kept ones would wait for the device
            logits = self.lm_head(states)
            return logits.where(kept[..., None].to(logits.device), 0)
        indices = kept.nonzero(as_tuple=True)
        logits = self.lm_head(states[indices])
        index = tuple(part.to(logits.device) for part in indices)
        return logits.new_zeros(*states.shape[:-1], logits.shape[-1]).index_put_(index, logits)


def has_pixels(pixel_values: Tensor | None) -> bool:
    """For a batch without images, a processor may give an empty tensor."""
    return pixel_values is not None and len(pixel_values) > 0


def has_media(inputs: Mapping[str, Any]) -> bool:
    """Whether images or videos are among the keywords of `forward` or `generate`."""
    encoded = inputs.get("mm_encoder_outputs") or {}
    return any(encoded.get(kind) is not None or has_pixels(inputs.get(name)) for kind, name in PIXELS.items())


def within_prompt(mask: Tensor, prompt_mask: Tensor | None) -> Tensor:
    if prompt_mask is None:
        return mask
    if prompt_mask.shape != mask.shape:
        raise InputError(
            f"prompt_mask must have the input's shape {tuple(mask.shape)}; got {tuple(prompt_mask.shape)}."
        )
    return mask & prompt_mask.to(mask.device, torch.bool)
