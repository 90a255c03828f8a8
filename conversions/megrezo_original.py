"""Converting Megrez-O from its original layout, shard by shard and without running any of its code."""

import re
from collections.abc import Mapping
from functools import partial
from inspect import signature
from pathlib import Path

import torch
from transformers import GenerationConfig, WhisperFeatureExtractor
from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ..models.megrezo.configuration_megrezo import MegrezOConfig
from ..models.megrezo.modeling_megrezo import MegrezO
from ..processors.image_processing_megrezo import MegrezOImageProcessor
from ..processors.processing_megrezo import MegrezOProcessor
from .hub_source import Source
from .shards import accounted, read_shapes, renamed_by, shard_names, write_renamed
from .sources import plain_tokenizer, read_json, set_ending

RENAMED = {
    r"llm\.model\.": "model.language_model.",
    r"llm\.lm_head\.": "lm_head.",
    r"vision\.vpm\.": "model.vision_tower.",
    r"vision\.resampler\.": "model.resampler.",
    r"audio\.audio\.proj\.": "model.audio_projector.",
    r"audio\.audio\.audio_bos_eos_token\.": "model.audio_ends.",
    r"audio\.audio\.positional_embedding$": "model.audio_tower.embed_positions.weight",
    r"audio\.audio\.ln_post\.": "model.audio_tower.layer_norm.",
    r"audio\.audio\.(conv[12])\.": r"model.audio_tower.\1.",
    **{
        rf"audio\.audio\.blocks\.(\d+)\.{re.escape(old)}\.": rf"model.audio_tower.layers.\1.{new}."
        for old, new in {
            "attn.query": "self_attn.q_proj",
            "attn.key": "self_attn.k_proj",
            "attn.value": "self_attn.v_proj",
            "attn.out": "self_attn.out_proj",
            "attn_ln": "self_attn_layer_norm",
            "mlp.0": "fc1",
            "mlp.2": "fc2",
            "mlp_ln": "final_layer_norm",
        }.items()
    },
}
STEPS_A_SECOND = 50  # of Whisper's encoder
COMPUTED = re.compile(
    r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|resampler\.pos_embed|embeddings\.position_ids)$"
)

our_name = partial(renamed_by, RENAMED)  # None for a name that the original layout does not have


def is_unused(name: str, config: MegrezOConfig) -> bool:
    """Tables that the model computes itself, and the layer that `drop_vision_last_layer` leaves out."""
    last_layer = f"vision.vpm.encoder.layers.{config.vision_config.num_hidden_layers - 1}."
    return bool(COMPUTED.search(name)) or (config.drop_vision_last_layer and name.startswith(last_layer))


def is_original(source: Source) -> bool:
    """Whether a Megrez-O checkpoint has the original's tensor names."""
    return any(map(our_name, read_shapes(source, shard_names(source)[0])))


def write_converted(source: Source, config: MegrezOConfig, markers: Mapping[str, str] | None, folder: Path) -> str:
    """Write all files but the model card, and return its remark on the tensors. All checks precede the writing."""
    processor, shards = _processor(source, config, markers), shard_names(source)
    with torch.device("meta"):
        expected = MegrezO(config).state_dict()
    may_lack = {"lm_head.weight"} if config.tie_word_embeddings else set()
    names, unused = accounted(source, shards, expected, our_name, lambda name: is_unused(name, config), may_lack)
    write_renamed(source, shards, names, folder)
    config.architectures, config.auto_map, config.use_cache = [MegrezO.__name__], {}, True
    config.media_start_ids = [processor.marker_ids[name] for name in ("im_start", "slice_start", "audio_start")]
    for part in (config, config.vision_config, config.audio_config):
        part._name_or_path = ""  # it holds a path on the original authors' machine
    config.save_pretrained(folder)
    generation = GenerationConfig.from_dict(read_json(source, GENERATION_CONFIG_NAME))
    set_ending(generation, processor.stop_token_ids or (), processor.pad_id)
    generation.use_cache = True
    generation.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)
    processor.save_pretrained(folder)
    left_out = f" The model does not read these, which are left out: {', '.join(f'`{name}`' for name in unused)}."
    return f"Its {len(names)} tensors are renamed." + left_out * bool(unused)


def _processor(source: Source, config: MegrezOConfig, markers: Mapping[str, str] | None) -> MegrezOProcessor:
    stored = read_json(source, IMAGE_PROCESSOR_NAME) | read_json(source, PROCESSOR_NAME)
    stored |= stored["image_processor"] if isinstance(stored.get("image_processor"), dict) else {}
    stored = {name.removesuffix("_token"): value for name, value in stored.items()}  # as MiniCPM-V saves its markers
    slicing = {name: stored[name] for name in signature(MegrezOImageProcessor).parameters if name in stored}
    slicing |= {"patch_size": config.vision_config.patch_size, "image_feature_size": config.query_num}
    audio = config.audio_config
    extractor = WhisperFeatureExtractor(audio.n_mels, chunk_length=max(1, audio.n_ctx // STEPS_A_SECOND))
    tokenizer = plain_tokenizer(source, config.vocab_size)
    return MegrezOProcessor(MegrezOImageProcessor(**slicing), extractor, tokenizer, markers=markers)
