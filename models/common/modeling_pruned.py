"""The forward pass that all families share: put image features in their tokens, prune, and line the results up."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import MultimodalBaseModelOutputWithPast, MultimodalCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from ..llama.pruning_decoder import embed
from ..pruning.methods import Pruning
from ..pruning.report import RowReport
from ..pruning.settings import PruningSettings
from .image_output import (
    MediaMismatchError,
    any_of,
    by_row,
    field_in_columns,
    in_columns,
    require_matching_images,
    with_features,
)
from .prompt_from_labels import LabelledBatch, token_numbers
from .pruned_loss import Targets, at_logits

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


@dataclass
class LeanModelOutput(MultimodalBaseModelOutputWithPast):
    """After pruning, `kept_mask` (batch, length) marks the positions that have an output. The others hold zeros."""

    kept_mask: Tensor | None = None
    pruning: tuple[RowReport, ...] | None = None


@dataclass
class LeanCausalLMOutput(MultimodalCausalLMOutputWithPast):
    pruning: tuple[RowReport, ...] | None = None


class PrunedBackbone(PreTrainedModel):
    """A tower and a pruning language model, without a head. A family adds `get_image_features` and `image_options`.

    One whose videos have a token of their own also adds `get_video_features` and `video_options`.
    """

    kinds: ClassVar[tuple[str, ...]] = ("image",)  # of the media that come as pixels
    image_options: ClassVar[tuple[str, ...]] = ()  # keywords of `forward` that are meant for `get_image_features`
    video_options: ClassVar[tuple[str, ...]] = ()
    unread_inputs: ClassVar[tuple[str, ...]] = ()  # what the processor gives and the token ids tell as well

    @property
    def media_inputs(self) -> set[str]:
        """The keywords of `forward` that are meant for the tower."""
        return {*(PIXELS[kind] for kind in self.kinds), *self.image_options, *self.video_options}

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
        marks = {kind: self.find_image_tokens(input_ids, inputs_embeds, kind) for kind in self.kinds}
        return {kind: within_prompt(own, prompt_mask) for kind, own in marks.items()}

    def encode_images(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        """Run the tower as `settings` ask. The result can be passed on as `mm_encoder_outputs={"image": result}`.

        Args:
            tokens: The prompts' ids, or their embeddings.
            visual: Marks their image tokens, (batch, length).
        """
        return self.get_image_features(pixel_values, return_dict=True, **options)

    def encode_videos(
        self, tokens: Tensor, visual: Tensor, settings: PruningSettings, pixel_values: Tensor, **options: Any
    ) -> Any:
        """As `encode_images`, for `mm_encoder_outputs={"video": result}`."""
        return self.get_video_features(pixel_values, return_dict=True, **options)

    def complete(self, kind: str, encoded: Any, options: Mapping[str, Any]) -> Any:
        """Add what the stock `get_image_features` leaves out, if this family needs more."""
        return encoded

    def take_media(
        self,
        inputs: dict[str, Any],
        tokens: Tensor,
        marks: Mapping[str, Tensor],
        settings: PruningSettings,
        **wanted: Any,
    ) -> dict[str, Any]:
        """Take the pixels, their options and `mm_encoder_outputs` out of `inputs`, and give the media encoded."""
        given = {name: inputs.pop(name, None) for name in self.media_inputs}
        encoded = {kind: one for kind, one in (inputs.pop("mm_encoder_outputs", None) or {}).items() if one is not None}
        for kind in self.kinds:
            options = {name: given[name] for name in getattr(self, f"{kind}_options")}
            if kind in encoded and has_pixels(given[PIXELS[kind]]):
                raise ValueError(f"Pass either {PIXELS[kind]} or mm_encoder_outputs, not both.")
            if kind in encoded:
                encoded[kind] = self.complete(kind, encoded[kind], options)
            elif has_pixels(given[PIXELS[kind]]):
                encode = self.encode_images if kind == "image" else self.encode_videos
                encoded[kind] = encode(tokens, marks[kind], settings, given[PIXELS[kind]], **options, **wanted)
        return encoded

    def separate_media(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A processor's output in two parts: the language model's, and what `encode_media` takes."""
        rest = {name: value for name, value in inputs.items() if name not in self.unread_inputs}
        return rest, {name: rest.pop(name, None) for name in self.media_inputs}

    def encode_media(
        self, inputs: Mapping[str, Any], media: Mapping[str, Any], settings: PruningSettings
    ) -> dict[str, Any]:
        """The `mm_encoder_outputs` that go with `inputs` in place of `media`."""
        ids = inputs["input_ids"]
        return self.take_media(dict(media), ids, self.find_placeholders(ids, None), settings)

    def find_skipped(self, tokens: Tensor, visual: Tensor, shown: Tensor) -> Tensor:
        """Mark the image tokens that are not `shown`, and the text that only announces them."""
        return visual & ~shown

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
        settings = self.config.pruning_settings(pruning)
        kwargs = {name: value for name, value in kwargs.items() if name not in self.unread_inputs}
        wanted = {name: kwargs[name] for name in ("output_attentions", "output_hidden_states") if name in kwargs}
        embeddings = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        marks = self.find_placeholders(input_ids, inputs_embeds, prompt_mask)
        marks = {kind: own.to(embeddings.device) for kind, own in marks.items()}
        tokens = embeddings if input_ids is None else input_ids
        media = self.take_media(kwargs, tokens, marks, settings, **wanted)
        # A decoding step is left out: an image token that was generated is text.
        if settings.prunes and (cache is None or embeddings.shape[1] > 1):
            for kind in marks.keys() - media.keys():
                require_matching_images(marks[kind], [], kind)
            if input_ids is None and not media:
                self.warn_of_bare_embeddings()
        embeddings, later_features = with_features(embeddings, marks, media)
        images = media.get("image")
        return self.run_decoder(
            embeddings,
            settings,
            visual=any_of(marks[kind] for kind in media or marks),
            images=images,
            videos=media.get("video"),
            skipped=None if images is None else self._skipped(tokens, marks["image"], settings, images),
            cues=field_in_columns("cues", marks, media) if settings.needs_cues else None,
            places=field_in_columns("places", marks, media),
            later_features=later_features,
            cache=cache,
            prompt_mask=prompt_mask,
            **kwargs,
        )

    def warn_of_bare_embeddings(self) -> None:
        warnings.warn(
            "inputs_embeds came without images, so nothing is pruned. To prune, leave the image tokens' "
            "embeddings in place and pass the images or mm_encoder_outputs.",
            stacklevel=3,
        )

    def run_decoder(
        self,
        embeddings: Tensor,
        settings: PruningSettings,
        *,
        visual: Tensor,
        images: Any,
        cache: Cache | None,
        cues: Tensor | None,
        skipped: Tensor | None = None,
        audio: Tensor | None = None,
        clips: Any = None,
        videos: Any = None,
        output_pruning: bool = False,
        **kwargs: Any,
    ) -> LeanModelOutput:
        """`embeddings` hold the media's features. `visual` and `audio` mark what may be pruned."""
        past = int(cache.get_seq_length()) if cache is not None and output_pruning else 0
        sees = images is not None or videos is not None
        has_media = sees or (clips is not None and settings.for_audio is not None)
        outputs = self.get_decoder()(
            inputs_embeds=embeddings,
            cache=cache,
            visual_mask=visual if has_media else None,
            pruning=settings,
            skipped_mask=skipped,
            tower_cues=cues,
            audio_mask=audio,
            return_dict=True,
            **kwargs,
        )
        reports = self._report(visual & sees, past, outputs.get("stages"), images) if output_pruning else None
        if reports and audio is not None and clips is not None:
            heard = self._report(audio, past, outputs.get("audio_stages"), None)
            reports = tuple(replace(report, audio=own) for report, own in zip(reports, heard, strict=True))
        return LeanModelOutput(
            **{name: value for name, value in outputs.items() if name not in ("stages", "audio_stages")},
            image_outputs=images,
            video_outputs=videos,
            audio_outputs=clips,
            pruning=reports,
        )

    def _skipped(self, tokens: Tensor, visual: Tensor, settings: PruningSettings, images: Any) -> Tensor | None:
        if images.get("shown") is None:
            if settings.changes_tower:
                warnings.warn(
                    "The images were encoded in full, so the tower saved nothing. Pass pixel_values.", stacklevel=2
                )
            return None
        if not settings.changes_tower:
            raise ValueError(
                "These images were encoded with tower savings, which this call's settings lack. "
                "Use the same settings for both, or pass pixel_values."
            )
        return self.find_skipped(tokens, visual, in_columns(visual, images.shown))

    def _report(self, visual: Tensor, past: int, stages: Sequence[Any] | None, images: Any) -> tuple[RowReport, ...]:
        depth, reports = self.config.text_config.num_hidden_layers, []
        for index, marks in enumerate(visual):
            report = RowReport(marks.nonzero()[:, 0] + past, stages[index] if stages else (), depth)
            if images is not None and images.get("shown") is not None:
                shown, work = (
                    by_row(visual, parts)[index].to(marks.device) for parts in (images.shown, images.patch_work)
                )
                report = replace(report, skipped=report.visual[~shown], patch_work=work)
            reports.append(report)
        return tuple(reports)


class PrunedHead(PreTrainedModel):
    """`self.model`, a `PrunedBackbone`, followed by `self.lm_head`."""

    closing_tokens: ClassVar[int] = 0  # how many tokens the processor writes after an image's last one

    def build(self, config: Any, backbone_class: Any) -> None:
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

    def find_media_tokens(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The placeholders of each kind of media, (batch, length)."""
        return self.model.find_placeholders(inputs.get("input_ids"), inputs.get("inputs_embeds"))

    def _labelled_batch(
        self, inputs: Mapping[str, Any], targets: Targets, logits_to_keep: int | Tensor, prompt_mask: Tensor | None
    ) -> LabelledBatch:
        media = {kind: within_prompt(marks, prompt_mask) for kind, marks in self.find_media_tokens(inputs).items()}
        like = media["image"]
        return LabelledBatch(
            targets.labelled_tokens(like, logits_to_keep),
            media,
            token_numbers(inputs.get("attention_mask"), like),
            self.closing_tokens,
            self.config.pruning_settings(inputs.get("pruning")),
            None if prompt_mask is None else prompt_mask.to(like.device, torch.bool),
        )

    def _run_labelled(self, batch: LabelledBatch, inputs: Mapping[str, Any]) -> LeanModelOutput:
        """A labelled image token is an image's if the images need it. Else it is an answer's text, as in `generate`."""
        try:
            outputs = self.model(**inputs, prompt_mask=batch.prompt(), return_dict=True)
        except MediaMismatchError:
            media = batch.media_outside_answers() if batch.labelled else batch.media
            if all(torch.equal(marks, batch.media[kind]) for kind, marks in media.items()):
                raise
            batch = replace(batch, media=media)
            outputs = self.model(**inputs, prompt_mask=batch.prompt(), return_dict=True)
        batch.warn_if_unlike_generate()
        return outputs

    def _logits(self, states: Tensor, kept: Tensor | None) -> Tensor:
        if kept is None:
            return self.lm_head(states)
        places = kept.nonzero(as_tuple=True)
        logits = self.lm_head(states[places])
        index = tuple(part.to(logits.device) for part in places)
        return logits.new_zeros(*states.shape[:-1], logits.shape[-1]).index_put_(index, logits)


def has_pixels(pixel_values: Tensor | None) -> bool:
    """For a batch without images, a processor may give an empty tensor."""
    return pixel_values is not None and len(pixel_values) > 0


def within_prompt(marks: Tensor, prompt_mask: Tensor | None) -> Tensor:
    if prompt_mask is None:
        return marks
    if prompt_mask.shape != marks.shape:
        raise ValueError(
            f"prompt_mask must have the input's shape {tuple(marks.shape)}; got {tuple(prompt_mask.shape)}."
        )
    return marks & prompt_mask.to(marks.device, torch.bool)
