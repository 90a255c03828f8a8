"""SmallVLM's processor: each image keeps its aspect ratio, and each of its patches becomes one token."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature, PreTrainedTokenizerBase
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches
from transformers.processing_utils import MultiModalData

from ..utils.checks import InputError
from .call_arguments import Images, Lengths, checked_side, flattened, image_list, media_by_sample, read_images
from .control_tokens import require_plain_messages
from .media.image_reading import ImageSource
from .shipped_processor import ShippedProcessor

IMAGE_KEYS = ("pixel_values", "spatial_shapes", "pixel_attention_mask")
PER_TOKEN = {"input_ids": np.int64, "attention_mask": np.bool_, "prompt_mask": np.bool_, "offset_mapping": np.int64}
TOKEN_KEYS = ("input_ids", "attention_mask", "assistant_masks", "prompt_mask", "offset_mapping")

Tokenized = Mapping[str, object] | Sequence[Mapping[str, object]]
Texts = str | Sequence[str]
Sample = dict[str, Any]  # ids and masks as lists, and later as tensors


class SmallVLMProcessor(ShippedProcessor):
    """Makes SmallVLM's inputs. The methods that take `inputs` work on one sample's dict of lists, and change it.

    Args:
        tokenizer: It gains the image token as a special token.
        image_processor: SigLIP2's for variable resolution, such as `Siglip2ImageProcessorPil`.
        chat_template: For `apply_chat_template`.
        **kwargs: Ignored.
    """

    image_token = "<|image_pad|>"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        image_processor: BaseImageProcessor,
        chat_template: str | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(tokenizer, image_processor, chat_template=chat_template)
        if not hasattr(image_processor, "max_num_patches"):
            raise InputError(f"SmallVLM needs a Siglip2ImageProcessorPil; got a {type(image_processor).__name__}.")
        tokenizer.add_special_tokens({"extra_special_tokens": [self.image_token]}, replace_extra_special_tokens=False)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(self.image_token)
        self.pad_token_id = tokenizer.pad_token_id
        self.special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values()]

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "spatial_shapes"]

    def __call__(
        self,
        inputs: Tokenized | Texts | None = None,
        images: Images = None,
        text: Texts | None = None,
        **kwargs: object,
    ) -> BatchFeature:
        """Expand each image token to its image's patches, then truncate, pad and make tensors.

        Args:
            inputs: Tokenized samples: a dict with `input_ids` and perhaps `attention_mask` and `assistant_masks` or
                `prompt_mask`, for one sample or a batch; or a list of such dicts. Or text.
            images: One image, a flat list in reading order, or a list for each sample. `read_image` reads them.
            text: A string or a list of them. It is ignored if `inputs` has `input_ids`.
            **kwargs: `truncation`, `padding`, `max_length`, `padding_side`, `pad_to_multiple_of`, `return_tensors`,
                `allow_urls`, and options of the image processor or the tokenizer. `padding=True` pads to
                `max_length`, which is 1024 by default.
        """
        options = flattened(kwargs, ("videos", "audio"))
        lengths = Lengths.pop_from(options, self.tokenizer.padding_side)
        allow_urls, kind = options.pop("allow_urls", False), options.pop("return_tensors", None) or "pt"
        if kind not in ("pt", "np"):
            raise InputError(f"return_tensors must be 'pt' or 'np'; got {kind!r}.")
        known = self.image_processor.valid_kwargs.__annotations__
        image_options = {name: options.pop(name) for name in [*options] if name in known}
        rows = token_rows(self._tokenized(inputs, text, options))
        counts = [row["input_ids"].count(self.image_token_id) for row in rows]
        groups = media_by_sample(images, counts, self.image_token)
        pixels = dict(zip(IMAGE_KEYS, self._transform(groups, allow_urls, image_options), strict=True))
        grids = pixels["spatial_shapes"].tolist()
        for row, count, end in zip(rows, counts, accumulate(counts), strict=True):
            row["spatial_shapes"] = grids[end - count : end]
            self.process_inputs(row)
        batch = self.join(rows, lengths) | pixels
        return BatchFeature({key: value.numpy() for key, value in batch.items()} if kind == "np" else batch)

    def _tokenized(self, inputs: Any, text: object, options: dict[str, object]) -> Tokenized:
        if _is_text(inputs):
            if text is not None:
                raise InputError("Text came both as the first argument and as text=. Leave one out.")
            inputs, text = None, inputs
        if inputs is not None and (not isinstance(inputs, Mapping) or "input_ids" in inputs or text is None):
            return inputs if isinstance(inputs, list | tuple) else [inputs]
        if not _is_text(text):
            raise InputError(f"Give text=, a string or a list of strings, or tokenized inputs; got {text!r:.80}.")
        texts = text if isinstance(text, str) else [*text]
        return {**(inputs or {}), **self.tokenizer(texts, padding=False, truncation=False, **options)}

    def join(self, rows: list[Sample], lengths: Lengths) -> dict[str, Tensor]:
        """Batch the ids and masks of expanded samples. Their own padding is replaced."""
        for number, row in enumerate(rows):
            if len(rows) > 1 or lengths.padding in ("longest", "max_length"):
                self._unpad(row)
            if not row["input_ids"]:
                raise InputError(f"Sample {number} has no tokens. Give it text or an image token.")
            if lengths.truncation:
                self.truncate(row, lengths.max_length, sample=number)
            self.check(row, sample=number)
        width = lengths.width([len(row["input_ids"]) for row in rows])
        rows = [self.to_tensor(self.padding(row, width, lengths.side)) for row in rows]
        keys = [key for key in PER_TOKEN if key in rows[0]]
        return {key: torch.cat([row[key] for row in rows]) if len(rows) > 1 else rows[0][key] for key in keys}

    def _unpad(self, inputs: Sample) -> None:
        if all(inputs["attention_mask"]):
            return
        pairs = enumerate(zip(inputs["input_ids"], inputs["attention_mask"], strict=True))
        real = [column for column, (token, attended) in pairs if attended or token != self._pad_id()]
        for key in inputs.keys() & PER_TOKEN:
            inputs[key] = inputs[key][real[0] : real[-1] + 1] if real else []

    def _pad_id(self) -> int | None:
        return self.tokenizer.pad_token_id if self.pad_token_id is None else self.pad_token_id

    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        """Refuses special tokens other than the image's in messages, and adds `prompt_mask` to `assistant_masks`."""
        require_plain_messages(self, conversation, [self.image_token])
        kwargs["processor_kwargs"] = dict(kwargs.get("processor_kwargs") or {})  # transformers writes into it
        result = super().apply_chat_template(conversation, *args, **kwargs)
        if isinstance(result, Mapping) and "assistant_masks" in result:
            mask = result["attention_mask"]
            answers = (torch.as_tensor if isinstance(mask, Tensor) else np.asarray)(result["assistant_masks"])
            return BatchFeature({**result, "assistant_masks": answers, "prompt_mask": mask & (answers == 0)})
        return result

    def image_transform(self, images: Images, *, allow_urls: bool = False, **options: object) -> tuple[Tensor, ...]:
        """`pixel_values`, `spatial_shapes` and `pixel_attention_mask`. `options` go to the image processor."""
        return self._transform([image_list(images)], allow_urls, options)

    def _transform(
        self, groups: list[list[ImageSource]], allow_urls: bool, options: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        dtypes = (str(getattr(source, "dtype", "")) for group in groups for source in group)
        if options.get("do_rescale") is False and any("float" in dtype for dtype in dtypes):
            raise InputError("Arrays from 0 to 1 are recognised as such. Leave out do_rescale=False.")
        if images := read_images(groups, allow_urls):
            outputs = self.image_processor(images, return_tensors="pt", **options)
            return tuple(outputs[key] for key in IMAGE_KEYS)
        patches = options.get("max_num_patches") or self.image_processor.max_num_patches
        edge = options.get("patch_size") or self.image_processor.patch_size
        pixels = torch.empty(0, patches, 3 * edge**2, dtype=torch.float32)
        return pixels, torch.empty(0, 2, dtype=torch.int64), torch.empty(0, patches, dtype=torch.int32)

    def process_images(self, images: Images, inputs: Sample, **options: Any) -> Sample:
        """Add the three image keys."""
        inputs.update(zip(IMAGE_KEYS, self.image_transform(images, **options), strict=True))
        return inputs

    def get_image_token_length(self, inputs: Sample) -> list[int]:
        """Each image's number of tokens."""
        shapes = inputs.get("spatial_shapes")
        return [] if shapes is None else [int(rows) * int(columns) for rows, columns in shapes]

    def _get_num_multimodal_tokens(
        self, image_sizes: Sequence[tuple[int, int]] = (), **kwargs: object
    ) -> MultiModalData:
        """As in transformers, the sizes are heights and widths."""
        edge, most = self.image_processor.patch_size, self.image_processor.max_num_patches
        scaled = [get_image_size_for_max_num_patches(height, width, edge, most) for height, width in image_sizes]
        tokens = [height * width // edge**2 for height, width in scaled]
        return MultiModalData(num_image_tokens=tokens, num_image_patches=[1] * len(tokens))

    def process_inputs(self, inputs: Sample) -> Sample:
        """Repeat each image token, and its values in the masks, once for each patch of its image."""
        (row,), sizes = token_rows(inputs), self.get_image_token_length(inputs)
        media_by_sample(sizes, [row["input_ids"].count(self.image_token_id)], self.image_token)
        expanded: Sample = {key: [] for key in row}
        start = 0
        for size in sizes:
            column = row["input_ids"].index(self.image_token_id, start)
            for key, values in row.items():
                expanded[key] += values[start:column] + [values[column]] * size
            start = column + 1
        inputs.pop("assistant_masks", None)
        inputs.update({key: expanded[key] + values[start:] for key, values in row.items()})
        return inputs

    def truncate(self, inputs: Sample, max_length: int, *, sample: int = 0) -> Sample:
        """Keep the first `max_length` tokens, unless that cuts an image. Errors name the sample by `sample`."""
        ids = inputs["input_ids"]
        if cut := ids[max_length:].count(self.image_token_id):
            raise InputError(
                f"Sample {sample} has {len(ids)} tokens, and truncating to {max_length} would cut {cut} image tokens. "
                f"Raise max_length to {len(ids) - ids[::-1].index(self.image_token_id)} or more, "
                "or lower max_num_patches."
            )
        for key in inputs.keys() & PER_TOKEN:
            inputs[key] = inputs[key][:max_length]
        return inputs

    def padding(self, inputs: Sample, max_length: int, padding_side: str | None = None) -> Sample:
        """Pad to `max_length`, on `padding_side` or else on the tokenizer's side."""
        if (missing := max_length - len(inputs["input_ids"])) <= 0:
            return inputs
        if self._pad_id() is None:
            raise InputError("The tokenizer has no pad token. Set one: tokenizer.pad_token = tokenizer.eos_token.")
        on_left = checked_side(padding_side or self.tokenizer.padding_side) == "left"
        for key in inputs.keys() & PER_TOKEN:
            filler = [{"input_ids": self._pad_id(), "offset_mapping": (0, 0)}.get(key, 0)] * missing
            inputs[key] = filler + inputs[key] if on_left else inputs[key] + filler
        return inputs

    def to_tensor(self, inputs: Sample) -> Sample:
        """Make the ids and masks tensors of one row."""
        for key in inputs.keys() & PER_TOKEN:
            inputs[key] = torch.from_numpy(np.array([inputs[key]], PER_TOKEN[key]))
        return inputs

    def check(self, inputs: Sample, *, sample: int = 0) -> None:
        """Raise `InputError` unless there is an image token for each patch."""
        ids = inputs["input_ids"]
        tokens = (ids if isinstance(ids, list) else ids.flatten().tolist()).count(self.image_token_id)
        if tokens != (patches := sum(self.get_image_token_length(inputs))):
            raise InputError(
                f"Sample {sample} has {tokens} image tokens, and its images have {patches} patches. "
                "Expand the tokens once, with process_inputs, and do not cut them."
            )


def _is_text(value: object) -> TypeGuard[Texts]:
    texts = value if isinstance(value, list | tuple) else [value]
    return bool(texts) and all(isinstance(text, str) for text in texts)


def token_rows(inputs: Tokenized) -> list[Sample]:
    """A dict of new, flat lists for each sample. `inputs` holds one sample or a batch, or is a list of such."""
    rows = [row for part in ([inputs] if isinstance(inputs, Mapping) else inputs) for row in _rows_of(part)]
    if not rows:
        raise InputError("The batch is empty. Give at least one sample.")
    for number, row in enumerate(rows):
        row.setdefault("attention_mask", [1] * len(row["input_ids"]))
        sizes = {key: len(values) for key, values in row.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"Sample {number} has ids and masks of unequal lengths: {sizes}. Make them together.")
        if (answers := row.pop("assistant_masks", None)) is not None:
            row["prompt_mask"] = [not answer for answer in answers]
        if "prompt_mask" in row and not all(row["attention_mask"]):
            row["prompt_mask"] = [*map(min, row["prompt_mask"], row["attention_mask"])]
        if row.keys() != rows[0].keys():
            raise InputError(f"Sample {number} has {[*row]}, and sample 0 has {[*rows[0]]}. Give all the same masks.")
    return rows


def _rows_of(inputs: Mapping[str, object]) -> list[Sample]:
    if not isinstance(inputs, Mapping) or inputs.get("input_ids") is None:
        found = f"the keys {[*inputs]}" if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        raise InputError(
            f"A tokenized sample is a dict with input_ids; got {found}. Pass text as text=, images as images=, "
            "and a conversation to apply_chat_template."
        )
    columns = {key: _listed(inputs[key]) for key in TOKEN_KEYS if inputs.get(key) is not None}
    if not columns["input_ids"] or not isinstance(columns["input_ids"][0], list):
        return [columns]
    sizes = {key: len(rows) if rows and isinstance(rows[0], list) else 0 for key, rows in columns.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"The batch has unequal numbers of rows: {sizes}. Make its ids and masks together.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _listed(values: object) -> Any:
    if hasattr(values, "tolist"):
        return values.tolist()
    if not isinstance(values, list | tuple):
        return values
    return [*values] if not values or isinstance(values[0], int) else [*map(_listed, values)]
