"""Turning a checkpoint into a Hub repository that prunes where leanvlm is not installed."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..models.pruning.methods import Pruning
from .loading import Source, load, load_config, load_processor, own_or_auto
from .model_card import model_card
from .sources import copy_files, copy_licences, find_file, require_apart
from .staging import require_free, staged_folder


def convert(
    source: Source, out: str | os.PathLike[str], pruning: Pruning | None = None, *, force: bool = False
) -> Path:
    """Write weights, config, processor, code and a model card to the folder `out`, whole or not at all.

    Args:
        source: A Hub id or a folder, stock or converted.
        out: The new folder.
        pruning: The settings to store. By default a converted checkpoint's own, else `auto`.
        force: Replace `out` and all that it holds.
    """
    target = Path(out).resolve()
    require_free(target, force)
    require_apart(target, source)
    config = load_config(source, own_or_auto(load_config(source)) if pruning is None else pruning)
    processor = load_processor(source)
    model = load(source, config.pruning)  # proves that every tensor is there
    with staged_folder(target, force) as folder:
        _write_model(source, model, folder)
        processor.save_pretrained(folder)
        copy_licences(source, folder)
        card = model_card(target.name, source, find_file(source, "README.md"), config)
        (folder / "README.md").write_text(card, encoding="utf-8")
    return target


def _write_model(source: Source, model: Any, folder: Path) -> None:
    """Copy safetensors byte for byte, whatever dtype the config names. Other formats are saved as safetensors."""
    if find_file(source, SAFE_WEIGHTS_NAME):
        copy_files(source, [SAFE_WEIGHTS_NAME], folder)
    elif index := find_file(source, SAFE_WEIGHTS_INDEX_NAME):
        shards = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
        if nested := [name for name in shards if Path(name).name != name]:
            raise ValueError(f"The index of {source} names the shard {nested[0]}. Shards must lie beside the index.")
        copy_files(source, [SAFE_WEIGHTS_INDEX_NAME, *shards], folder)
    else:
        model.save_pretrained(folder)
        return
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
