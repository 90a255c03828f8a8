"""Turning a checkpoint into a Hub repository that prunes where leanvlm is not installed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..models.pruning.methods import Pruning
from .chunked_conversion import convert_retriever
from .loading import RETRIEVERS, Source, load, load_config, load_processor, own_or_auto, read_config
from .megrezo_original import is_original, write_converted
from .model_card import model_card
from .processor_loading import WithoutVideo
from .shards import shard_names
from .sources import checked_target, copy_files, copy_licences, find_file
from .staging import staged_folder

PROCESSOR_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def convert(
    source: Source,
    out: str | os.PathLike[str],
    pruning: Pruning | None = None,
    *,
    force: bool = False,
    markers: Mapping[str, str] | None = None,
    family: str | None = None,
) -> Path:
    """Write weights, config, processor, code and a model card to the folder `out`, whole or not at all.

    Args:
        source: A Hub id or a folder: stock, converted, or Megrez-O in its original layout.
        out: The new folder.
        pruning: The settings to store. By default a converted checkpoint's own, else `auto`.
        force: Replace `out` and all that it holds.
        markers: For the original Megrez-O, the spellings of markers that are not found in its tokenizer.
        family: "chunked" makes a retrieval model of a stock Qwen-VL. A retrieval model is recognised without it.
    """
    if family not in (None, "chunked"):
        raise ValueError(f"family must be 'chunked' or None; got {family!r}. For a new SmallVLM, use assemble.")
    if markers is None and is_for_retrieval(source, family):
        return convert_retriever(source, out, pruning, force)
    target = checked_target(out, force, source)
    config = load_config(source, own_or_auto(load_config(source)) if pruning is None else pruning)
    from_original, remark = is_original(source, config), ""
    if markers is not None and not from_original:
        raise ValueError(f"markers are for Megrez-O in its original layout, which {source} is not. Leave them out.")
    with staged_folder(target, force) as folder:
        if from_original:
            remark = write_converted(source, config, markers, folder)
        else:
            _write_processor(source, folder)
            _write_model(source, load(source, config.pruning), folder)  # loading proves that every tensor is there
        copy_licences(source, folder)
        card = model_card(target.name, source, find_file(source, "README.md"), config, remark)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return target


def is_for_retrieval(source: Source, family: str | None) -> bool:
    return family == "chunked" or read_config(source).get("model_type") in RETRIEVERS


def _write_processor(source: Source, folder: Path) -> None:
    """If it was loaded without its part for video, the source's own settings go along, so that none is lost."""
    processor = load_processor(source)
    processor.save_pretrained(folder)
    if isinstance(processor, WithoutVideo):
        for name in PROCESSOR_SETTINGS:
            (folder / name).unlink(missing_ok=True)
        names = (*PROCESSOR_SETTINGS, "tokenizer_config.json")  # which names the processor's class too
        copy_files(source, [name for name in names if find_file(source, name)], folder)


def _write_model(source: Source, model: Any, folder: Path) -> None:
    """Copy safetensors byte for byte, whatever dtype the config names. Other formats are saved as safetensors."""
    shards = shard_names(source)
    if not shards[0].endswith(".safetensors"):
        model.save_pretrained(folder)
        return
    copy_files(source, shards if find_file(source, SAFE_WEIGHTS_NAME) else [SAFE_WEIGHTS_INDEX_NAME, *shards], folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
