"""Turning a checkpoint into a Hub repository that prunes where leanvlm is not installed."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from transformers import ProcessorMixin
from transformers.utils import GENERATION_CONFIG_NAME, PROCESSOR_NAME

from leanvlm.storage.staging import staged_folder

from ..generation.model_facts import as_ids, end_ids
from ..models.common.configuration_pruned import PrunedConfigMixin
from ..models.llava.configuration_llava import LeanLlavaConfig
from ..models.megrezo.configuration_megrezo import MegrezOConfig
from ..models.pruning.methods import Pruning
from ..processors.processing_idefics3 import TiledProcessor
from ..processors.processing_stock import StockProcessor
from ..utils.checks import InputError
from ..utils.flat_code import ShipsCode, write_flat_code
from .chunked_conversion import convert_retriever, retrieval_config
from .hub_source import HubOptions, Source, with_options
from .llava_original import original_config, tower_source, write_original
from .loading import RETRIEVERS, is_original_llava, load, load_config, load_processor, read_config
from .megrezo_original import is_original, write_converted
from .model_card import model_card, write_card
from .processor_loading import WithoutVideo
from .shards import copy_weights
from .sources import checked_target, copy_files, copy_licences, optional_files, read_json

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
        vision: For the original LLaVA-1.5, a vision encoder in place of the one that its config names.
        vision_revision: The revision of `vision`.
        **hub_options: As in `from_pretrained`. `revision` and `subfolder` are the source's alone.
    """
    if vision_revision and not vision:
        raise InputError("vision_revision is the revision of vision. Give both, or leave it out.")
    source, vision = with_options(source, **hub_options), vision and with_options(vision, revision=vision_revision)
    if family not in (None, "chunked"):
        raise InputError(f"family must be 'chunked' or None; got {family!r}. For a new SmallVLM, use assemble.")
    if markers is None and vision is None and is_for_retrieval(source, family):
        return convert_retriever(source, out, pruning, force)
    is_llava = vision or is_original_llava(read_config(source))
    target = checked_target(out, force, source, *([tower_source(source, vision)] if is_llava else []))
    config = source_config(source, vision)
    config.pruning = config.pruning_settings(pruning)
    from_original, remark = isinstance(config, MegrezOConfig) and is_original(source), ""
    if markers is not None and not from_original:
        raise InputError(f"markers are for Megrez-O in its original layout, which {source} is not. Leave them out.")
    with staged_folder(target, force) as folder:
        if from_original and isinstance(config, MegrezOConfig):
            remark = write_converted(source, config, markers, folder)
        elif is_llava and isinstance(config, LeanLlavaConfig):
            remark = write_original(source, vision, config, folder)
        else:
            processor = _write_processor(source, folder, TiledProcessor if config.tiled else StockProcessor)
            model = load(source, config.pruning)  # loading proves that every tensor is there
            copy_weights(source, model, folder)
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder)
            optional_files(source, [GENERATION_CONFIG_NAME])  # to warn if the model has had to do without it
            stored = model.generation_config.eos_token_id
            if (ends := end_ids(stored, processor.tokenizer)) != as_ids(stored):
                model.generation_config.eos_token_id = [*ends]
            model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)
        copy_licences(source, folder)
        write_card(folder, model_card(target.name, source, config, remark))
    return target


def source_config(source: Source, vision: Source | None = None) -> PrunedConfigMixin:
    """The pruned config for any generative model that can be converted."""
    return original_config(source, vision) if vision or is_original_llava(read_config(source)) else load_config(source)


def is_for_retrieval(source: Source, family: str | None) -> bool:
    return family == "chunked" or read_config(source).get("model_type") in RETRIEVERS


def _write_processor(source: Source, folder: Path, entry: type[StockProcessor]) -> ProcessorMixin:
    """If it was loaded without its video processor, the source's settings files are copied, so that none is lost."""
    processor = load_processor(source)
    processor.save_pretrained(folder)
    if isinstance(processor, WithoutVideo):
        for name in PROCESSOR_SETTINGS:
            (folder / name).unlink(missing_ok=True)
        names = (*PROCESSOR_SETTINGS, "tokenizer_config.json")  # which names the processor's class too
        copy_files(source, optional_files(source, names), folder)
    if not isinstance(processor, ShipsCode):
        _add_entry(folder, entry)
    return processor


def _add_entry(folder: Path, entry: type[StockProcessor]) -> None:
    """Make a stock processor load through `entry`, after the version check: an older transformers would misread it."""
    stored = [read_json(folder, name) for name in (*PROCESSOR_SETTINGS, "tokenizer_config.json")]
    if kind := next((values["processor_class"] for values in stored if values.get("processor_class")), None):
        name = f"{entry.__module__.rpartition('.')[2]}.{entry.__name__}"
        values = read_json(folder, PROCESSOR_NAME) | {"processor_class": kind, "auto_map": {"AutoProcessor": name}}
        (folder / PROCESSOR_NAME).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        write_flat_code(entry.__module__, folder)


def target_config(source: Source, family: str | None, markers: object, vision: Source | None) -> PrunedConfigMixin:
    """The config that `convert` starts from."""
    is_retriever = markers is None and not vision and is_for_retrieval(source, family)
    return retrieval_config(source) if is_retriever else source_config(source, vision)
