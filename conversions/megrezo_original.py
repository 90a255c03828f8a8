"""Turning Megrez-O's original layout into ours, shard by shard and without running any of its code."""

import json
from collections import Counter
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast, WhisperFeatureExtractor
from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ..models.megrezo.modeling_megrezo import MegrezO
from ..processors.image_processing_megrezo import MegrezOImageProcessor
from ..processors.processing_megrezo import MegrezOProcessor
from .loading import Source, require_exact_tensors
from .megrezo_names import is_unused, our_name
from .shards import read_shapes, shard_names, write_renamed
from .sources import find_file

STEPS_A_SECOND = 50  # of Whisper's encoder
REMOTE_CODE_KEYS = ("auto_map", "tokenizer_class", "processor_class")


def is_original(source: Source, config: Any) -> bool:
    if config.model_type != MegrezO.config_class.model_type:
        return False
    return any(map(our_name, read_shapes(source, shard_names(source)[0])))


def write_converted(source: Source, config: Any, markers: Mapping[str, str] | None, folder: Path) -> str:
    """Write all but the card, and return what it should say of the tensors. Every check comes before the weights."""
    processor, shards = _processor(source, config, markers), shard_names(source)
    names, unused = _accounted(source, shards, config)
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


def _accounted(source: Source, shards: list[str], config: Any) -> tuple[dict[str, str], list[str]]:
    """Our name for each tensor that the model needs, and the names of those that are known to be of no use."""
    with torch.device("meta"):
        expected = {name: tuple(tensor.shape) for name, tensor in MegrezO(config).state_dict().items()}
    stored = [item for shard in shards for item in read_shapes(source, shard).items()]
    unused = sorted(name for name, _ in stored if is_unused(name, config))
    shapes = {name: shape for name, shape in stored if name not in unused}
    names = {name: ours for name in shapes if (ours := our_name(name)) is not None and ours in expected}
    may_lack = {"lm_head.weight"} if config.tie_word_embeddings else set()
    twice = [f"{name} again" for name, count in Counter(name for name, _ in stored).items() if count > 1]
    faults = {
        "missing_keys": expected.keys() - {*names.values()} - may_lack,
        "unexpected_keys": [*(shapes.keys() - names.keys()), *twice],
        "mismatched_keys": [(name,) for name, ours in names.items() if shapes[name] != expected[ours]],
    }
    require_exact_tensors(source, faults)
    return names, unused


def _processor(source: Source, config: Any, markers: Mapping[str, str] | None) -> MegrezOProcessor:
    stored = _json(source, IMAGE_PROCESSOR_NAME) | _json(source, PROCESSOR_NAME)
    stored |= stored["image_processor"] if isinstance(stored.get("image_processor"), dict) else {}
    stored = {name.removesuffix("_token"): value for name, value in stored.items()}  # as MiniCPM-V saves its markers
    slicing = {name: stored[name] for name in signature(MegrezOImageProcessor).parameters if name in stored}
    slicing |= {"patch_size": config.vision_config.patch_size, "image_feature_size": config.query_num}
    audio = config.audio_config
    extractor = WhisperFeatureExtractor(audio.n_mels, chunk_length=max(1, audio.n_ctx // STEPS_A_SECOND))
    return MegrezOProcessor(MegrezOImageProcessor(**slicing), extractor, _tokenizer(source, config), markers=markers)


def _tokenizer(source: Source, config: Any) -> Any:
    """The plain class on the source's tokenizer.json, in place of a class of the source's own."""
    if not find_file(source, "tokenizer.json"):
        raise ValueError(f"{source} has no tokenizer.json. Save the tokenizer beside the weights.")
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ValueError(f"The tokenizer of {source} does not load. Copy it again. Cause: {error}") from error
    if len(tokenizer) > config.vocab_size:
        raise ValueError(
            f"The tokenizer of {source} has {len(tokenizer)} tokens, and its model {config.vocab_size}. "
            "Check that they belong together."
        )
    for key in REMOTE_CODE_KEYS:
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer


def _generation_config(source: Source, processor: MegrezOProcessor) -> GenerationConfig:
    generation = GenerationConfig.from_dict(_json(source, GENERATION_CONFIG_NAME))
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = dict.fromkeys([*(processor.stop_token_ids or ()), *own])
    generation.eos_token_id = [token for token in stops if token is not None] or None
    generation.pad_token_id, generation.use_cache, generation._from_model_config = processor.pad_id, True, False
    return generation


def _json(source: Source, name: str) -> dict[str, Any]:
    path = find_file(source, name)
    try:
        return {} if path is None else dict(json.loads(Path(path).read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} of {source} is damaged ({error}). Download or copy it again.") from error
