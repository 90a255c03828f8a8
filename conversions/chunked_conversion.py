"""Converting the published retrieval model, or a stock Qwen-VL, to `ChunkedImageModel`. No remote code is run."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase, Qwen2VLImageProcessorPil
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from leanvlm.storage.staging import staged_folder

from ..models.chunked.configuration_chunked import BACKBONES, ChunkedImageConfig
from ..models.chunked.modeling_chunked import ChunkedImageModel
from ..models.pruning.methods import Pruning
from ..processors.processing_chunked import ChunkedImageProcessor
from ..utils.checks import InputError
from .hub_source import Source, find_file, from_pretrained
from .loading import (
    GETTING_A_RETRIEVER,
    PUBLISHED_RETRIEVER,
    load,
    quant_method,
    read_config,
    require_unquantized,
    valid_config,
)
from .model_card import retrieval_card, write_card
from .shards import accounted, copy_weights, read_shapes, shard_names, with_new_rows, write_renamed
from .sources import checked_target, copy_licences, plain_tokenizer, read_json

TABLE, PROJECTION = "language_model.embed_tokens.weight", "contextual_projection.weight"
HEAD_FILE = "contextual_head.safetensors"  # where some releases keep the projection
PROMPT_FIELDS = ("document_prefix", "query_prefix", "boundary_marker", "query_length", "document_length")
NEW_TOKENS = ["[Q] ", "[D] ", "<|chunk_sep|>"]
UNUSED = re.compile(r"^(lm_head|mtp)\.|\.inv_freq$")


def retrieval_config(source: Source, pruning: Pruning | None = None) -> ChunkedImageConfig:
    """The retrieval config for any source that can be converted. No weights are read."""
    values = read_config(source)
    kind = values.get("model_type")
    if kind not in (ChunkedImageConfig.model_type, PUBLISHED_RETRIEVER, *BACKBONES):
        kinds = ", ".join([PUBLISHED_RETRIEVER, *BACKBONES])
        raise InputError(
            f"{source} is a {kind!r} model. For retrieval it must be one of: {kinds}. {GETTING_A_RETRIEVER}"
        )
    if kind != ChunkedImageConfig.model_type:
        require_unquantized(source, values)
    with valid_config():
        config = ChunkedImageConfig.from_dict(values) if kind == ChunkedImageConfig.model_type else _from_stock(values)
    config.pruning = config.pruning_settings(pruning)
    return config


def _from_stock(values: dict[str, Any]) -> ChunkedImageConfig:
    kind = values["model_type"] if values["model_type"] in BACKBONES else "qwen3_5"
    fields = {name: value for name, value in values.items() if name not in ("model_type", "auto_map")}
    for part in ("text", "vision"):  # releases differ in how they name the parts
        if isinstance(fields.get(f"{part}_config"), dict):
            fields[f"{part}_config"] = fields[f"{part}_config"] | {"model_type": f"{kind}_{part}"}
    stock = AutoConfig.for_model(kind, **fields)
    stock.text_config.is_causal = stock.text_config.use_cache = False
    stock.text_config._name_or_path = stock.vision_config._name_or_path = ""
    own = {"image_token_id": stock.image_token_id, "embedding_dim": values.get("embedding_dim")}
    dtype = stock.dtype or stock.text_config.dtype
    return ChunkedImageConfig(text_config=stock.text_config, vision_config=stock.vision_config, dtype=dtype, **own)


def convert_retriever(source: Source, out: str | os.PathLike[str], pruning: Pruning | None, force: bool) -> Path:
    """A stock model gains the three special tokens and an identity projection."""
    target = checked_target(out, force, source)
    values, config = read_config(source), retrieval_config(source, pruning)
    is_stock, tokenizer = values["model_type"] in BACKBONES, plain_tokenizer(source, config.text_config.vocab_size)
    new_tokens = [token for token in NEW_TOKENS if is_stock and token not in tokenizer.get_vocab()]
    tokenizer.add_tokens(new_tokens)
    processor = _processor(source, values, config, tokenizer)
    with staged_folder(target, force) as folder:
        if quant_method(config):  # converted already, so the weights stay. Loading proves that every tensor is there
            copy_weights(source, load(source), folder)
        else:
            _write_weights(source, config, is_stock, processor.tokenizer.convert_tokens_to_ids(new_tokens), folder)
        config.architectures = [ChunkedImageModel.__name__]
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        copy_licences(source, folder)
        write_card(folder, retrieval_card(target.name, source, config, is_stock))
    return target


def _write_weights(
    source: Source, config: ChunkedImageConfig, is_stock: bool, new_ids: list[int], folder: Path
) -> None:
    shards = shard_names(source)
    if find_file(source, HEAD_FILE) and not any(PROJECTION in read_shapes(source, shard) for shard in shards):
        shards.append(HEAD_FILE)
    with torch.device("meta"):
        expected = ChunkedImageModel(config).state_dict()
    names, _ = accounted(source, shards, expected, _our_name, UNUSED.search, {PROJECTION} if is_stock else set())

    def completed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if is_stock and TABLE in tensors:
            table = with_new_rows(tensors[TABLE], new_ids)
            config.text_config.vocab_size = len(table)
            return tensors | {TABLE: table, PROJECTION: torch.eye(*expected[PROJECTION].shape)}
        return tensors

    write_renamed(source, shards, names, folder, completed)


def _our_name(name: str) -> str:
    bare = name.removeprefix("model.")
    return bare if bare == name or bare.startswith(("visual.", "language_model.")) else f"language_model.{bare}"


def _processor(
    source: Source, values: dict[str, Any], config: ChunkedImageConfig, tokenizer: PreTrainedTokenizerBase
) -> ChunkedImageProcessor:
    own, vision = read_json(source, PROCESSOR_NAME), config.vision_config
    if "leanvlm_format" in own:
        return from_pretrained(ChunkedImageProcessor, source, trust_remote_code=False)
    stored = read_json(source, IMAGE_PROCESSOR_NAME) | (own.get("image_processor") or {})
    if config.backbone_type.startswith("qwen3"):
        stored = dict.fromkeys(("image_mean", "image_std"), [0.5] * 3) | stored
    images = Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        temporal_patch_size=vision.temporal_patch_size,
        **{name: stored[name] for name in ("image_mean", "image_std", "resample") if name in stored},
    )
    prompts = {name: values[name] for name in PROMPT_FIELDS if name in values}
    processor = ChunkedImageProcessor(images, tokenizer, **prompts)
    if (image_id := tokenizer.convert_tokens_to_ids(processor.mapper.vision_tokens[1])) != config.image_token_id:
        raise InputError(
            f"The image token of {source} is {image_id} in its tokenizer and {config.image_token_id} in its config. "
            "Check that they belong together."
        )
    return processor
