"""Turning a checkpoint into a Hub repository that prunes where leanvlm is not installed."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from transformers.utils import GENERATION_CONFIG_NAME, PROCESSOR_NAME

from ..models.common.flat_code import ShipsCode, write_flat_code
from ..models.common.processing_stock import StockProcessor
from ..models.pruning.methods import Pruning
from .chunked_conversion import convert_retriever
from .hub_source import HubOptions, Source, find_file, with_options
from .llava_original import original_config, tower_source, write_original
from .loading import RETRIEVERS, is_original_llava, load, load_config, load_processor, own_or_auto, read_config
from .megrezo_original import is_original, write_converted
from .model_card import model_card
from .processor_loading import WithoutVideo
from .shards import copy_weights
from .sources import checked_target, copy_files, copy_licences, optional_files, read_json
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
    vision: Source | None = None,
    vision_revision: str | None = None,
    **hub_options: Unpack[HubOptions],
) -> Path:
    """Write weights, config, processor, code and a model card to the folder `out`, whole or not at all.

    Args:
        source: A Hub id or a folder: stock, converted, or Megrez-O or LLaVA-1.5 in its original layout.
        out: The new folder.
        pruning: The settings to store. By default a converted checkpoint's own, else `auto`.
        force: Replace `out` and all that it holds.
        markers: For the original Megrez-O, the spellings of markers that are not found in its tokenizer.
        family: "chunked" makes a retrieval model of a stock Qwen-VL. A retrieval model is recognised without it.
        vision: For the original LLaVA-1.5, a tower in place of the one that its config names.
        vision_revision: The revision of `vision`.
        **hub_options: As in `from_pretrained`. `revision` and `subfolder` are the source's alone.
    """
    if vision_revision and not vision:
        raise ValueError("vision_revision is the revision of vision. Give both, or leave it out.")
    source, vision = with_options(source, **hub_options), vision and with_options(vision, revision=vision_revision)
    if family not in (None, "chunked"):
        raise ValueError(f"family must be 'chunked' or None; got {family!r}. For a new SmallVLM, use assemble.")
    if markers is None and vision is None and is_for_retrieval(source, family):
        return convert_retriever(source, out, pruning, force)
    has_tower = vision or is_original_llava(read_config(source))
    target = checked_target(out, force, source, *([tower_source(source, vision)] if has_tower else []))
    config = source_config(source, vision)
    config.pruning = config.pruning_settings(own_or_auto(config) if pruning is None else pruning)
    from_original, remark = is_original(source, config), ""
    if markers is not None and not from_original:
        raise ValueError(f"markers are for Megrez-O in its original layout, which {source} is not. Leave them out.")
    with staged_folder(target, force) as folder:
        if from_original:
            remark = write_converted(source, config, markers, folder)
        elif is_original_llava(read_config(source)):
            remark = write_original(source, vision, config, folder)
        else:
            _write_processor(source, folder)
            _write_model(source, load(source, config.pruning), folder)  # loading proves that every tensor is there
        copy_licences(source, folder)
        card = model_card(target.name, source, find_file(source, "README.md"), config, remark)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return target


def source_config(source: Source, vision: Source | None = None) -> Any:
    """Our config for any model that answers and can be converted."""
    return original_config(source, vision) if vision or is_original_llava(read_config(source)) else load_config(source)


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
        copy_files(source, optional_files(source, names), folder)
    if not isinstance(processor, ShipsCode):
        _add_version_check(folder)


def _add_version_check(folder: Path) -> None:
    """For a stock processor, whose files an older transformers would misread before it got to any code of ours."""
    stored = [read_json(folder, name) for name in (*PROCESSOR_SETTINGS, "tokenizer_config.json")]
    if kind := next((values["processor_class"] for values in stored if values.get("processor_class")), None):
        entry = f"{StockProcessor.__module__.rpartition('.')[2]}.{StockProcessor.__name__}"
        values = read_json(folder, PROCESSOR_NAME) | {"processor_class": kind, "auto_map": {"AutoProcessor": entry}}
        (folder / PROCESSOR_NAME).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        write_flat_code(StockProcessor.__module__, folder)


def _write_model(source: Source, model: Any, folder: Path) -> None:
    copy_weights(source, model, folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    optional_files(source, [GENERATION_CONFIG_NAME])  # to warn if the model has had to do without it
    model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)
