"""The inputs of a benchmark. A workload prepares any of its rows, as one batch, from the decoded image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, CLIPImageProcessorPil

from ..processors.chat_inputs import chat_inputs

Workload = Callable[[Sequence[int]], BatchFeature]

TEXT_LENGTHS = (40, 16, 96, 24, 64, 128, 32, 48)  # of rows 0, 1, ...; they repeat after the eighth
BEFORE_IMAGE = 5  # as many tokens as "<s>USER: " has


def synthetic_workload(config: Any, image: Image) -> Workload:
    """For a named shape, which has no tokenizer: one image and seeded random text per row."""
    edge = config.vision_config.image_size
    image_processor = CLIPImageProcessorPil(size={"shortest_edge": edge}, crop_size={"height": edge, "width": edge})
    visual = torch.full((config.image_seq_length,), config.image_token_id)

    def tokens(row: int) -> torch.Tensor:
        length = TEXT_LENGTHS[row % len(TEXT_LENGTHS)]
        text = torch.randint(3, config.image_token_id, (length,), generator=torch.Generator().manual_seed(row))
        return torch.cat([text[:BEFORE_IMAGE], visual, text[BEFORE_IMAGE:]])

    def prepare(rows: Sequence[int]) -> BatchFeature:
        input_ids = pad_sequence([tokens(row) for row in rows], batch_first=True, padding_side="left")
        pixels = image_processor([image] * len(rows), return_tensors="pt")
        return BatchFeature({"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), **pixels})

    return prepare


def chat_workload(processor: Any, image: Image, question: str) -> Workload:
    """For a checkpoint: row `n` repeats the question `n + 1` times, so that the rows differ in length."""
    return lambda rows: chat_inputs(processor, [([image], " ".join([question] * (row + 1))) for row in rows])
