"""From training samples to a batch with labels."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..utils.checks import InputError
from .call_arguments import Lengths, image_list
from .processing_smallvlm import IMAGE_KEYS, SmallVLMProcessor, token_rows


class SmallVLMCollator:
    """A `data_collator` for `Trainer`. Only answer tokens get labels. All samples have one of these forms:

    - `messages`, a conversation. Its images are inline, or under `images`.
    - `input_ids` and `assistant_masks` or `prompt_mask`, with one image token for each of `images`.
    - The processor's output, with a `prompt_mask`.

    Args:
        **options: For the processor, such as `truncation=True` and `max_length`. By default a batch is padded on the
            right, to its longest row.
    """

    def __init__(self, processor: SmallVLMProcessor, **options: Any) -> None:
        self.processor = processor
        self.options = {"padding": "longest", "padding_side": "right", **options}

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        form, images = _common_form(samples), [image_list(sample.get("images")) for sample in samples]
        if form == "pixel_values":
            batch = self._from_processed(samples)
        elif form == "input_ids":
            batch = dict(self.processor(samples, images, **self.options))
        else:
            batch = self.processor.apply_chat_template(
                [sample["messages"] for sample in samples],
                tokenize=True,
                return_dict=True,
                return_assistant_tokens_mask=True,
                processor_kwargs=self.options | ({"images": images} if any(images) else {}),
            )
        return self._labelled({key: value for key, value in batch.items() if key != "assistant_masks"})

    def _from_processed(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = token_rows(samples)
        if len(rows) != len(samples):
            raise InputError(f"The {len(samples)} samples hold {len(rows)} rows. Process each sample on its own.")
        for row, sample in zip(rows, samples, strict=True):
            row["spatial_shapes"] = sample["spatial_shapes"]
        batch = self.processor.join(rows, Lengths.pop_from(dict(self.options), "right"))
        with_images = [sample for sample in samples if len(sample["pixel_values"])]
        for key in IMAGE_KEYS if with_images else ():  # padded, since samples may differ in max_num_patches
            batch[key] = pad_sequence([image for sample in with_images for image in torch.as_tensor(sample[key])], True)
        return batch

    def _labelled(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if "prompt_mask" not in batch:
            raise InputError("The samples do not mark their answers. Add assistant_masks or prompt_mask to each.")
        prompt = batch["prompt_mask"] | (batch["input_ids"] == self.processor.image_token_id)  # images get no labels
        answers = batch["attention_mask"] & ~prompt
        if unanswered := (~answers.any(1)).nonzero()[:, 0].tolist():
            message = (
                f"Samples {unanswered} of this batch of {len(answers)} have no answer token. Check that each has an "
                "assistant's turn, that the chat template puts it in a generation block, and that max_length spares it."
            )
            if len(unanswered) == len(answers):
                raise InputError(message)
            warnings.warn(message, stacklevel=3)
        return batch | {"prompt_mask": prompt, "labels": batch["input_ids"].masked_fill(~answers, -100)}


def _common_form(samples: Sequence[Mapping[str, object]]) -> str:
    if not samples:
        raise InputError("The batch is empty. Give at least one sample.")
    keys = ("pixel_values", "input_ids", "messages")
    forms = [next((key for key in keys if sample.get(key) is not None), "") for sample in samples]
    for number, form in enumerate(forms):
        if not form or form != forms[0]:
            raise InputError(
                f"Sample {number} has the keys {[*samples[number]]}. Give all samples messages, or all input_ids. "
                "With Trainer, set remove_unused_columns=False."
            )
    return forms[0]
