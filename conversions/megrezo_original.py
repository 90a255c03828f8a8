"""Turning Megrez-O's original layout into ours, shard by shard and without running any of its code."""

from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, WhisperFeatureExtractor
from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ..models.megrezo.modeling_megrezo import MegrezO
from ..processors.image_processing_megrezo import MegrezOImageProcessor
from ..processors.processing_megrezo import MegrezOProcessor
from .hub_source import Source
from .megrezo_names import is_unused, our_name
from .new_tokens import set_ending
from .shards import accounted, read_shapes, shard_names, write_renamed
from .sources import plain_tokenizer, read_json

STEPS_A_SECOND = 50  # of Whisper's encoder


def is_original(source: Source, config: Any) -> bool:
    if config.model_type != MegrezO.config_class.model_type:
        return False
    return any(map(our_name, read_shapes(source, shard_names(source)[0])))


def write_converted(source: Source, config: Any, markers: Mapping[str, str] | None, folder: Path) -> str:
    """Write all but the card, and return what it should say of the tensors. Every check comes before the weights."""
    processor, shards = _processor(source, config, markers), shard_names(source)
    with torch.device("meta"):
        expected = MegrezO(config).state_dict()
    may_lack = {"lm_head.weight"} if config.tie_word_embeddings else set()
    names, unused = accounted(source, shards, expected, our_name, lambda name: is_unused(name, config), may_lack)
    write_renamed(source, shards, names, folder)
    config.architectures, config.auto_map, config.use_cache = [MegrezO.__name__], {}, True
    config.media_start_ids = [processor.marker_ids[name] for name in ("im_start", "slice_start", "audio_start")]
    for part in (config, config.vision_config, config.audio_config):
        part._name_or_path = ""  # a folder of the original's authors
    config.save_pretrained(folder)
    _generation_config(source, processor).to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)
    processor.save_pretrained(folder)
    left_out = f" The model does not read these, which are left out: {', '.join(f'`{name}`' for name in unused)}."
    return f"Its {len(names)} tensors are renamed." + left_out * bool(unused)


def _processor(source: Source, config: Any, markers: Mapping[str, str] | None) -> MegrezOProcessor:
    stored = read_json(source, IMAGE_PROCESSOR_NAME) | read_json(source, PROCESSOR_NAME)
    stored |= stored["image_processor"] if isinstance(stored.get("image_processor"), dict) else {}
    stored = {name.removesuffix("_token"): value for name, value in stored.items()}  # as MiniCPM-V saves its markers
    slicing = {name: stored[name] for name in signature(MegrezOImageProcessor).parameters if name in stored}
    slicing |= {"patch_size": config.vision_config.patch_size, "image_feature_size": config.query_num}
    audio = config.audio_config
    extractor = WhisperFeatureExtractor(audio.n_mels, chunk_length=max(1, audio.n_ctx // STEPS_A_SECOND))
    return MegrezOProcessor(
        MegrezOImageProcessor(**slicing), extractor, plain_tokenizer(source, config.vocab_size), markers=markers
    )


def _generation_config(source: Source, processor: MegrezOProcessor) -> GenerationConfig:
    generation = GenerationConfig.from_dict(read_json(source, GENERATION_CONFIG_NAME))
    set_ending(generation, processor.stop_token_ids or (), processor.pad_id)
    generation.use_cache = True
    return generation
