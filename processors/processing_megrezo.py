"""Megrez-O's processor: conversations with images and speech become tokens, pixels, mel features and bounds."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, TensorType, WhisperFeatureExtractor
from transformers.processing_utils import MultiModalData

from ..utils.checks import InputError, positive
from ..utils.flat_code import Folder
from .call_arguments import Images, Lengths, checked_side, flattened, image_list, read_each
from .control_tokens import require_plain_messages
from .conversations import AUDIO_TAG, IMAGE_TAG, Prompt, as_batch, clip_list, render, text_prompts, with_media
from .image_processing_megrezo import MegrezOImageProcessor
from .media.audio_reading import AudioSource, audio_name, read_audio
from .media.image_limits import require_few_pixels
from .media.image_reading import ImageSource, read_image
from .media.input_limits import DEFAULT_LIMITS
from .megrezo_batches import AudioBatchFeature, ImageBatchFeature, MegrezOBatch, collate, pad_strips, truncated
from .megrezo_markers import find_markers, find_pairs
from .shipped_processor import ShippedProcessor

TORCH = TensorType.PYTORCH
TAGS = re.compile(f"{re.escape(IMAGE_TAG)}|{re.escape(AUDIO_TAG)}")
STOP_TOKENS = ("<|turn_end|>", "<|eos|>")
TEMPLATE_OPTIONS = ("tools", "documents", "continue_final_message")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|role_start|>{{ message['role'] }}<|role_end|>{{ message['content'] }}<|turn_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|role_start|>assistant<|role_end|>{% endif %}"
)
LEAST_FRAMES = 3  # fewer mel frames give no token

Conversations = Sequence[Mapping[str, object]] | Sequence[Sequence[Mapping[str, object]]]
Clips = AudioSource | None  # one clip, a list, or a list per sample


def load_image(image: ImageSource) -> Image:
    return read_image(image)


def load_audio(audio: AudioSource, sample_rate: int = 16000) -> np.ndarray:
    return read_audio(audio, sample_rate)


class MegrezOProcessor(ShippedProcessor):
    """Makes Megrez-O's inputs.

    Args:
        image_processor: A `MegrezOImageProcessor`. Its marker tokens are set to `markers`.
        audio_feature_extractor: A `WhisperFeatureExtractor`, by default with 128 mel bins.
        tokenizer: It gains each marker's spelling and id, as `audio_start` and `audio_start_id` for example.
        chat_template: By default the tokenizer's, or else Megrez's.
        markers: Spellings for any of `im_start`, `im_end`, `slice_start`, `slice_end`, `audio_start`, `audio_end` and
            the placeholder `unk`. By default they are looked up in the tokenizer.
    """

    audio_feature_extractor: WhisperFeatureExtractor
    image_token, audio_token = IMAGE_TAG, AUDIO_TAG
    media_options = ("max_slice_nums", "use_image_id", "sampling_rate", "allow_urls", "limits")

    def __init__(
        self,
        image_processor: MegrezOImageProcessor | None = None,
        audio_feature_extractor: WhisperFeatureExtractor | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        chat_template: str | None = None,
        markers: Mapping[str, str] | None = None,
    ) -> None:
        if tokenizer is None:
            raise InputError("MegrezOProcessor needs a tokenizer. Pass one as tokenizer=.")
        super().__init__(
            image_processor or MegrezOImageProcessor(),
            audio_feature_extractor or WhisperFeatureExtractor(feature_size=128),
            tokenizer,
            chat_template=chat_template or tokenizer.chat_template or CHAT_TEMPLATE,
        )
        self.markers = find_markers(tokenizer, self.image_processor, markers)
        self.marker_ids = {name: self.tokenizer.convert_tokens_to_ids(token) for name, token in self.markers.items()}
        for name in self.markers.keys() - {"audio_start", "audio_end"}:
            setattr(self.image_processor, name, self.markers[name])
        for name in self.markers.keys() - {"unk"}:  # the original model's code expects them on the tokenizer
            setattr(tokenizer, name, self.markers[name])
            setattr(tokenizer, f"{name}_id", self.marker_ids[name])

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Folder, *args: Any, **kwargs: Any) -> Self:
        """The image processor is loaded here, since `AutoImageProcessor` does not know it without leanvlm."""
        if kwargs.get("image_processor") is None:
            hub_options = {name: value for name, value in kwargs.items() if name != "return_unused_kwargs"}
            images = MegrezOImageProcessor.from_pretrained(pretrained_model_name_or_path, *args, **hub_options)
            kwargs["image_processor"] = images
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "position_ids", "image_encoding", "audio_encoding"]

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pad_token_id or 0

    @property
    def stop_token_ids(self) -> list[int] | None:
        known = self.tokenizer.get_added_vocab()
        ids = [*(known[token] for token in STOP_TOKENS if token in known), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ids) if token is not None] or None

    def __call__(
        self,
        conversations: Conversations | None = None,
        apply_chat_template: bool = True,
        max_length: int | None = None,
        return_tensors: str | None = TORCH,
        apply_data_collator: bool = True,
        *,
        text: str | Sequence[str] | None = None,
        images: Images = None,
        audio: Clips = None,
        **kwargs: object,
    ) -> Any:
        """A batch from one conversation, a list of them, or `text` with tags. The arguments are not changed.

        Args:
            apply_chat_template: Without it, the contents are joined by newlines.
            max_length: Cut each sample to this length. Cutting media is an error.
            apply_data_collator: Without it, the result is a sample without a batch axis, or a list of samples.
            images: For `text`, or for typed parts without a source: a flat list in reading order, or one per sample.
            audio: The same for clips.
            **kwargs: `add_generation_prompt` (true by default), `padding`, `padding_side`, `pad_to_multiple_of`,
                `truncation`, the `media_options`, and options of the tokenizer.
        """
        options = flattened({"max_length": max_length, **kwargs} if max_length is not None else kwargs, ("videos",))
        _require_torch(options.pop("return_tensors", return_tensors))
        lengths = self._lengths(options)
        media = {name: options.pop(name) for name in self.media_options if name in options}
        audio = options.pop("audios", None) if audio is None else audio
        if (conversations is None) == (text is None):
            raise InputError("Pass either a conversation or text=.")
        if text is None:
            prompts, is_batch = self._rendered(conversations, apply_chat_template, options)
        else:
            prompts, is_batch = text_prompts(text), not isinstance(text, str)
        samples = []
        for number, prompt in enumerate(with_media(prompts, images, audio)):
            try:
                expanded, encodings = self.process_multimodal_inputs(prompt.text, prompt.images, prompt.clips, **media)
                sample = self.merge_encodings(self.tokenizer(expanded, **options), encodings)
            except InputError as error:
                raise InputError(f"Sample {number}: {error}") from error
            samples.append(truncated(sample, lengths.max_length, number) if lengths.truncation else sample)
        if not apply_data_collator:
            return samples if is_batch else samples[0]
        width = lengths.width([len(sample["input_ids"]) for sample in samples])
        return collate(samples, self.model_input_names[:3], self.pad_id, width, lengths.side)

    def _lengths(self, options: dict[str, object]) -> Lengths:
        """Here `padding=True` pads to the longest row, and `max_length` has no default."""
        has_length = options.get("max_length") is not None
        if options.get("padding") == "max_length" and not has_length:
            raise InputError("padding='max_length' needs max_length. Give it, or use padding='longest'.")
        options["padding"] = "longest" if options.get("padding") is True else options.get("padding")
        options["truncation"] = has_length and options.get("truncation", True)
        return Lengths.pop_from(options, self.tokenizer.padding_side)

    def _rendered(self, conversations: object, templated: bool, options: dict[str, Any]) -> tuple[list[Prompt], bool]:
        """Render the prompts. Pops the template's own options from `options`; the rest are template variables."""
        own = {name: options.pop(name) for name in TEMPLATE_OPTIONS if name in options}
        own["add_generation_prompt"] = options.pop("add_generation_prompt", not own.get("continue_final_message"))
        template = self._resolve_chat_template(options.pop("chat_template", None)) if templated else None
        batch, is_batch = as_batch(conversations)
        if templated:  # tags and markers are checked later, against the media
            markers = [marker for name, marker in self.markers.items() if name != "unk"]
            require_plain_messages(self, batch, [IMAGE_TAG, AUDIO_TAG, *markers])
        return [render(messages, self.tokenizer, template, **options | own) for messages in batch], is_batch

    def apply_chat_template(  # type: ignore[override]  # the signature of Megrez-O's original processor
        self,
        conversation: Conversations,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        processor_kwargs: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The prompt with its tags; with `tokenize`, its ids; with `return_dict` too, the whole batch."""
        if kwargs.pop("return_assistant_tokens_mask", False):
            raise InputError("Megrez's template does not mark answers. Add labels to samples, and use data_collator.")
        kwargs |= {**(processor_kwargs or {}), "chat_template": chat_template}
        kwargs["add_generation_prompt"] = add_generation_prompt
        if tokenize:
            batch = self(conversation, **kwargs)
            return batch if return_dict else batch["input_ids"]
        prompts, is_batch = self._rendered(conversation, True, kwargs)
        return [prompt.text for prompt in prompts] if is_batch else prompts[0].text

    def process_image(
        self,
        image_input: Images,
        do_pad: bool = True,
        max_slice_nums: int | None = None,
        return_tensors: str | None = TORCH,
        **kwargs: Any,
    ) -> ImageBatchFeature:
        """One image or a list of them. The pieces are always padded to the largest, whatever `do_pad` says."""
        _require_torch(return_tensors)
        allow_urls = kwargs.get("allow_urls", False)
        require_few_pixels(image_list(image_input))
        images = read_each(image_list(image_input), lambda one: read_image(one, allow_urls=allow_urls), "Image")
        if not images:
            raise InputError("No image was given. Give one, or a list of them.")
        pieces = self.image_processor(images, max_slice_nums=max_slice_nums, return_tensors="pt")
        (strips,), (sizes,), (image_sizes,) = (pieces[key] for key in ("pixel_values", "tgt_sizes", "image_sizes"))
        pixels, mask = self.pad_images(strips, sizes)
        features = ImageBatchFeature({"pixel_values": pixels, "tgt_sizes": sizes, "patch_attention_mask": mask})
        features["image_sizes"], features.max_slice_nums = torch.tensor(image_sizes), max_slice_nums
        return features

    def _get_num_multimodal_tokens(
        self, image_sizes: Sequence[tuple[int, int]] = (), max_slice_nums: int | None = None, **kwargs: object
    ) -> MultiModalData:
        """As in transformers, the sizes are heights and widths."""
        grids = [self.image_processor.get_sliced_grid(size[::-1], max_slice_nums) or (0, 0) for size in image_sizes]
        pieces = [1 + columns * rows for columns, rows in grids]
        tokens = [count * self.image_processor.image_feature_size for count in pieces]
        return MultiModalData(num_image_tokens=tokens, num_image_patches=pieces)

    def pad_images(self, pixel_values_list: Sequence[Tensor], tgt_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """`pixel_values` and `patch_attention_mask`."""
        return pad_strips(pixel_values_list, tgt_sizes)

    def process_audio(self, audio_input: Clips, return_tensors: str | None = TORCH, **kwargs: Any) -> AudioBatchFeature:
        """One clip or a list of them. `sampling_rate` is the rate of arrays that come without one."""
        _require_torch(return_tensors)
        extractor = self.audio_feature_extractor
        clips = read_each(clip_list(audio_input), lambda one: self._read_clip(one, kwargs), "Clip")
        if not clips:
            raise InputError("No clip was given. Give one, or a list of them.")
        mels = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]
        steps = torch.tensor([(len(clip) // extractor.hop_length - 1) // 2 + 1 for clip in clips])
        lengths, spans = torch.stack([steps, steps // 2], 1), (steps // 2 + 2).tolist()
        return AudioBatchFeature({"input_audios": mels, "input_audio_lengths": lengths, "audio_span_tokens": spans})

    def _read_clip(self, source: AudioSource, options: Mapping[str, Any]) -> np.ndarray:
        extractor = self.audio_feature_extractor
        rate, least = extractor.sampling_rate, LEAST_FRAMES * extractor.hop_length
        samples = read_audio(
            source,
            rate,
            array_rate=options.get("sampling_rate"),
            max_seconds=extractor.n_samples / rate,
            allow_urls=options.get("allow_urls", False),
            limits=options.get("limits") or DEFAULT_LIMITS,
        )
        if len(samples) < least:
            raise InputError(
                f"The audio clip {audio_name(source)} is too short: it has {len(samples)} samples at {rate} Hz. "
                f"Give at least {least}, which is {least / rate:g} seconds."
            )
        return samples

    def insert_image_feature_placeholders(
        self,
        prompt: str,
        image_features: BatchFeature | None,
        max_slice_nums: int | None = None,
        use_image_id: bool | None = None,
    ) -> str:
        """Expand each image tag. `max_slice_nums` is by default the one that the features were made with."""
        most = getattr(image_features, "max_slice_nums", None) if max_slice_nums is None else max_slice_nums
        sizes = enumerate(image_features["image_sizes"] if image_features else ())
        texts = [self.image_processor.get_slice_image_placeholder(size, at, most, use_image_id) for at, size in sizes]
        return _expanded(prompt, IMAGE_TAG, texts, "images")

    def insert_audio_feature_placeholders(self, prompt: str, audio_features: BatchFeature | None) -> str:
        """Expand each audio tag."""
        start, filler, end = (self.markers[name] for name in ("audio_start", "unk", "audio_end"))
        spans = audio_features["audio_span_tokens"] if audio_features else ()
        return _expanded(prompt, AUDIO_TAG, [start + filler * int(span) + end for span in spans], "clips")

    def process_multimodal_inputs(
        self, text: str, images: Images = None, audios: Clips = None, return_tensors: str | None = TORCH, **kwargs: Any
    ) -> tuple[str, dict[str, BatchFeature | None]]:
        """The text with its tags expanded, and a dict with `image_encoding` and `audio_encoding`."""
        images, clips = image_list(images), clip_list(audios)
        untagged = TAGS.sub(" ", text)
        for name, marker in self.markers.items():
            if name != "unk" and marker in untagged:
                raise InputError(f"The text contains {marker}, the model's own marker. Remove it, or use a tag.")
        _require_tags(text, IMAGE_TAG, len(images), "images")
        _require_tags(text, AUDIO_TAG, len(clips), "clips")
        vision = self.process_image(images, return_tensors=return_tensors, **kwargs) if images else None
        audio = self.process_audio(clips, return_tensors, **kwargs) if clips else None
        text = self.insert_image_feature_placeholders(text, vision, use_image_id=kwargs.get("use_image_id"))
        return self.insert_audio_feature_placeholders(text, audio), {"image_encoding": vision, "audio_encoding": audio}

    def compute_bounds_image(self, input_ids: Tensor | Sequence[int]) -> Tensor:
        """For each piece, the column after its start marker and that of its end marker."""
        ids = self.marker_ids
        pairs = find_pairs(input_ids, [ids["im_start"], ids["slice_start"]], [ids["im_end"], ids["slice_end"]], "image")
        return pairs + pairs.new_tensor([1, 0])

    def compute_bounds_audio(self, input_ids: Tensor | Sequence[int]) -> Tensor:
        """For each clip, the columns of its start marker and of its end marker."""
        return find_pairs(input_ids, [self.marker_ids["audio_start"]], [self.marker_ids["audio_end"]], "audio")

    def merge_encodings(
        self, text_encodings: Mapping[str, object], multimodal_inputs: Mapping[str, BatchFeature | None]
    ) -> MegrezOBatch:
        """One sample, without a batch axis, from its `input_ids` and the encodings of its media."""
        ids = torch.as_tensor(text_encodings["input_ids"], dtype=torch.int32)
        if not ids.numel() or ids.numel() != ids.shape[-1]:
            raise InputError(f"A sample needs one row of one or more tokens; got the shape {tuple(ids.shape)}.")
        ids, given = ids.flatten(), text_encodings.get("attention_mask")
        mask = torch.ones_like(ids, dtype=torch.bool) if given is None else torch.as_tensor(given).bool().flatten()
        vision, audio = (multimodal_inputs.get(key) for key in ("image_encoding", "audio_encoding"))
        image_bounds, audio_bounds = self.compute_bounds_image(ids), self.compute_bounds_audio(ids)
        pieces = len(vision["tgt_sizes"]) if vision else 0
        _require_placeholders("image", image_bounds.diff(), [self.image_processor.image_feature_size] * pieces)
        _require_placeholders("audio", audio_bounds.diff() - 1, audio["audio_span_tokens"] if audio else [])
        return MegrezOBatch(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(0) - 1).clamp(min=0),
            image_encoding=MegrezOBatch(vision, image_bounds=image_bounds) if vision else None,
            audio_encoding=MegrezOBatch(audio, audio_bounds=audio_bounds) if audio else None,
        )

    def data_collator(
        self,
        examples: Sequence[Mapping[str, Any]],
        padding_value: int = 0,
        max_length: int | None = 4096,
        collate_labels: bool = False,
        padding_side: str = "right",
    ) -> MegrezOBatch:
        """A batch from uncollated samples. Text beyond `max_length` is cut with a warning; media there are an error."""
        keys = self.model_input_names[:3] + ["labels"] * collate_labels
        if not examples:
            raise InputError("The batch is empty. Give at least one sample.")
        keys += ["prompt_mask"] * any("prompt_mask" in example for example in examples)
        samples = []
        for number, example in enumerate(examples):
            shapes = {key: tuple(np.shape(example[key])) if key in example else None for key in keys}
            if len(set(shapes.values())) > 1 or len(shapes["input_ids"] or ()) != 1:
                raise InputError(
                    f"Sample {number} has the shapes {shapes}. Each must be (length,), as with "
                    "apply_data_collator=False."
                )
            limit = positive("max_length", max_length, length := len(example["input_ids"]))
            samples.append(truncated(example, limit, number))
            if length > limit:
                warnings.warn(f"Sample {number} is cut from {length} tokens to {limit}.", stacklevel=2)
        width = max(len(sample["input_ids"]) for sample in samples)
        return collate(samples, keys, padding_value, width, checked_side(padding_side))


def _require_torch(return_tensors: object) -> None:
    if return_tensors not in (None, "pt"):
        raise InputError(f"return_tensors must be 'pt'; got {return_tensors!r}.")


def _require_tags(prompt: str, tag: str, count: int, media: str) -> None:
    if prompt.count(tag) != count:
        raise InputError(f"The prompt has {prompt.count(tag)} tags {tag} and {count} {media}. Give one tag for each.")


def _expanded(prompt: str, tag: str, texts: list[str], media: str) -> str:
    _require_tags(prompt, tag, len(texts), media)
    return "".join(before + text for before, text in zip(prompt.split(tag), [*texts, ""], strict=True))


def _require_placeholders(kind: str, found: Tensor, needed: Sequence[int]) -> None:
    if (sizes := found.flatten().tolist()) != [*map(int, needed)]:
        raise InputError(
            f"The ids hold {sizes} {kind} fillers between markers, and the media need {[*needed]}. Expand the tags "
            "with the same settings, do not truncate, and check that each marker and the filler is a special token."
        )
