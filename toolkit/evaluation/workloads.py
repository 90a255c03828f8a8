"""The inputs of a benchmark. A workload prepares any of its rows, as one batch, from the decoded image."""

from collections.abc import Callable, Sequence

import torch
import transformers
from PIL.Image import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Split
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, Idefics3Processor, PreTrainedTokenizerFast, ProcessorMixin

from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.processors.chat_inputs import chat_inputs
from leanvlm.processors.image_processing_megrezo import MegrezOImageProcessor
from leanvlm.processors.megrezo_markers import SPELLINGS
from leanvlm.processors.processing_megrezo import MegrezOProcessor

from ..engine.preprocessing import processor_for

Workload = Callable[[Sequence[int]], BatchFeature]

TEXT_LENGTHS = (40, 16, 96, 24, 64, 128, 32, 48)  # of rows 0, 1, ...; they repeat after the eighth
BEFORE_IMAGE = 5  # as many tokens as "<s>USER: " has
WORDS = 1000


def synthetic_workload(config: PrunedConfigMixin, image: Image, pruning: PruningSettings | None = None) -> Workload:
    """For a named shape, which has no tokenizer: one image and seeded random text per row."""
    if config.supports_audio:
        return _megrez_workload(config, image)
    if config.tiled:
        return _smolvlm_workload(config, image, pruning)
    if config.uses_mrope:
        return _qwen_workload(config, image)
    edge = config.vision_config.image_size
    image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": edge}, crop_size=edge)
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


def _word_tokenizer(markers: Sequence[str]) -> PreTrainedTokenizerFast:
    """It has the padding, then the markers, a line break and words of one token."""
    words = ["<pad>", *markers, "\n", *(f"w{index}" for index in range(WORDS))]
    backend = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = Split(" ", "removed")
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=[*markers])


def _prompts(rows: Sequence[int], image_token: str) -> list[str]:
    texts = ([f"w{index}" for index in _random_text(row, 0, WORDS).tolist()] for row in rows)
    return [" ".join([*text[:BEFORE_IMAGE], image_token, *text[BEFORE_IMAGE:]]) for text in texts]


def synthetic_megrez_processor(config: PrunedConfigMixin) -> MegrezOProcessor:
    """The real processor, on a stand-in for its tokenizer."""
    tokenizer = _word_tokenizer([spellings[0] for spellings in SPELLINGS.values()])
    return MegrezOProcessor(MegrezOImageProcessor(image_feature_size=config.query_num), tokenizer=tokenizer)


def _megrez_workload(config: PrunedConfigMixin, image: Image) -> Workload:
    processor = synthetic_megrez_processor(config)
    return lambda rows: processor(
        text=_prompts(rows, processor.image_token), images=[image] * len(rows), padding_side="left"
    )


def _smolvlm_workload(config: PrunedConfigMixin, image: Image, pruning: PruningSettings | None) -> Workload:
    """The real processor with SmolVLM's sizes, on a stand-in for its tokenizer."""
    vision, tags = config.vision_config, [f"<row_{row}_col_{column}>" for row in "1234" for column in "1234"]
    tokenizer = _word_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "\n\n", *tags])
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 4 * vision.image_size}, max_image_size={"longest_edge": vision.image_size}
    )
    per_tile = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    processor = processor_for(Idefics3Processor(images, tokenizer, per_tile), config, pruning)
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    return lambda rows: processor([[image]] * len(rows), _prompts(rows, "<image>"), **options)


def _qwen_workload(config: PrunedConfigMixin, image: Image) -> Workload:
    """The real image processor, with Qwen3-VL's settings."""
    vision, halves = config.vision_config, [0.5] * 3
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}  # they count pixels
    images = transformers.Qwen2VLImageProcessorPil(
        size=size, patch_size=vision.patch_size, image_mean=halves, image_std=halves
    )

    def prepare(rows: Sequence[int]) -> BatchFeature:
        pixels = images([image] * len(rows), return_tensors="pt")
        count = len(pixels["pixel_values"]) // len(rows) // vision.spatial_merge_size**2
        visual = torch.tensor(
            [config.vision_start_token_id, *[config.image_token_id] * count, config.vision_end_token_id]
        )
        texts = [_random_text(row, 3, WORDS) for row in rows]
        ids = pad_sequence(
            [torch.cat([one[:BEFORE_IMAGE], visual, one[BEFORE_IMAGE:]]) for one in texts], True, 0, "left"
        )
        masks = {"attention_mask": (ids != 0).long(), "mm_token_type_ids": (ids == config.image_token_id).long()}
        return BatchFeature({"input_ids": ids, **masks, **pixels})

    return prepare


def visual_tokens(config: PrunedConfigMixin, inputs: BatchFeature) -> torch.Tensor:
    """How many each row has."""
    if config.supports_audio:
        return config.query_num * inputs["image_encoding"]["image_bounds"][:, 0].bincount()
    return (inputs["input_ids"] == config.image_token_id).sum(1)


def chat_workload(processor: ProcessorMixin, image: Image, question: str) -> Workload:
    """For a checkpoint: row `n` repeats the question `n + 1` times, so that the rows differ in length."""
    return lambda rows: chat_inputs(processor, [([image], " ".join([question] * (row + 1))) for row in rows])
