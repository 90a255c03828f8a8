"""The inputs of a benchmark. A workload prepares any of its rows, as one batch, from the decoded image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL.Image import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Split
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, CLIPImageProcessorPil, PreTrainedTokenizerFast

from ..processors.chat_inputs import chat_inputs
from ..processors.image_processing_megrezo import MegrezOImageProcessor
from ..processors.megrezo_markers import SPELLINGS
from ..processors.processing_megrezo import MegrezOProcessor

Workload = Callable[[Sequence[int]], BatchFeature]

TEXT_LENGTHS = (40, 16, 96, 24, 64, 128, 32, 48)  # of rows 0, 1, ...; they repeat after the eighth
BEFORE_IMAGE = 5  # as many tokens as "<s>USER: " has
WORDS = 1000


def synthetic_workload(config: Any, image: Image) -> Workload:
    """For a named shape, which has no tokenizer: one image and seeded random text per row."""
    if config.hears:
        return _megrez_workload(config, image)
    edge = config.vision_config.image_size
    image_processor = CLIPImageProcessorPil(size={"shortest_edge": edge}, crop_size={"height": edge, "width": edge})
    visual = torch.full((config.image_seq_length,), config.image_token_id)

    def tokens(row: int) -> torch.Tensor:
        text = _random_text(row, 3, config.image_token_id)
        return torch.cat([text[:BEFORE_IMAGE], visual, text[BEFORE_IMAGE:]])

    def prepare(rows: Sequence[int]) -> BatchFeature:
        input_ids = pad_sequence([tokens(row) for row in rows], batch_first=True, padding_side="left")
        pixels = image_processor([image] * len(rows), return_tensors="pt")
        return BatchFeature({"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), **pixels})

    return prepare


def _random_text(row: int, low: int, high: int) -> torch.Tensor:
    length = TEXT_LENGTHS[row % len(TEXT_LENGTHS)]
    return torch.randint(low, high, (length,), generator=torch.Generator().manual_seed(row))


def synthetic_megrez_processor(config: Any) -> MegrezOProcessor:
    """The real processor, on a tokenizer that has the markers, a line break and words of one token."""
    markers = [spellings[0] for spellings in SPELLINGS.values()]
    words = ["<pad>", *markers, "\n", *(f"w{index}" for index in range(WORDS))]
    backend = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = Split(" ", "removed")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=markers)
    return MegrezOProcessor(MegrezOImageProcessor(image_feature_size=config.query_num), tokenizer=tokenizer)


def _megrez_workload(config: Any, image: Image) -> Workload:
    processor = synthetic_megrez_processor(config)

    def prompt(row: int) -> str:
        text = [f"w{index}" for index in _random_text(row, 0, WORDS).tolist()]
        return " ".join([*text[:BEFORE_IMAGE], processor.image_token, *text[BEFORE_IMAGE:]])

    return lambda rows: processor(text=[*map(prompt, rows)], images=[image] * len(rows), padding_side="left")


def visual_tokens(config: Any, inputs: Any) -> torch.Tensor:
    """How many each row has."""
    if config.hears:
        return config.query_num * inputs["image_encoding"]["image_bounds"][:, 0].bincount()
    return (inputs["input_ids"] == config.image_token_id).sum(1)


def chat_workload(processor: Any, image: Image, question: str) -> Workload:
    """For a checkpoint: row `n` repeats the question `n + 1` times, so that the rows differ in length."""
    return lambda rows: chat_inputs(processor, [([image], " ".join([question] * (row + 1))) for row in rows])
