"""A checkpoint's weight files, read one at a time."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from ..utils.checks import InputError
from .hub_source import Source, find_file, required_file
from .loading import read_config, require_exact_tensors, require_unquantized
from .sources import copy_files, read_json

Edit = Callable[[dict[str, Tensor]], dict[str, Tensor]]  # changes a shard after its tensors are renamed
NEW_ROW_SPREAD = 0.1  # of the old rows' standard deviation: enough to tell new tokens apart, even in half precision


def shard_names(source: Source) -> list[str]:
    """The weight files: safetensors if there are any, or else PyTorch's pickles."""
    for single, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if find_file(source, single):
            return [single]
        if find_file(source, index):
            listed = read_json(source, index)
            try:
                names = sorted(set(listed["weight_map"].values()))
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{index} of {source} is damaged ({error!r}). Download or copy it again.") from error
            if nested := [name for name in names if Path(name).name != name]:
                raise InputError(
                    f"The index of {source} names the shard {nested[0]}. Shards must lie beside the index."
                )
            return names
    raise FileNotFoundError(f"{source} has no {SAFE_WEIGHTS_NAME} or other weights. Download or copy them.")


def copy_weights(source: Source, model: PreTrainedModel, folder: Path) -> None:
    """Copy safetensors byte for byte, whatever dtype the config names. Other formats are saved from `model`."""
    shards = shard_names(source)
    if not shards[0].endswith(".safetensors"):
        model.save_pretrained(folder)
        return
    copy_files(source, shards if find_file(source, SAFE_WEIGHTS_NAME) else [SAFE_WEIGHTS_INDEX_NAME, *shards], folder)


def read_shapes(source: Source, shard: str) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape, without reading its values."""
    if not shard.endswith(".safetensors"):
        return {name: tuple(tensor.shape) for name, tensor in read_shard(source, shard).items()}
    with _readable(source, shard) as path, safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_shard(source: Source, shard: str) -> dict[str, Tensor]:
    """The tensors are memory-mapped. A pickle's code is not run."""
    with _readable(source, shard) as path:
        if shard.endswith(".safetensors"):
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))


@contextmanager
def _readable(source: Source, shard: str) -> Iterator[str]:
    path = required_file(source, shard)
    try:
        yield path
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(
            f"{shard} of {source} is damaged, or holds more than tensors. Download or copy it again."
        ) from error


def accounted(
    source: Source,
    shards: list[str],
    expected: Mapping[str, Tensor],
    our_name: Callable[[str], str | None],
    is_unused: Callable[[str], object],
    may_lack: set[str],
) -> tuple[dict[str, str], list[str]]:
    """Check the stored tensors against `expected`. Returns the renaming, and the names of unused tensors."""
    require_unquantized(source, read_config(source))
    stored = [item for shard in shards for item in read_shapes(source, shard).items()]
    shapes = {name: shape for name, shape in stored if not is_unused(name)}
    names = {name: ours for name in shapes if (ours := our_name(name)) is not None and ours in expected}
    repeats = Counter(names[name] for name, _ in stored if name in names)
    faults = {
        "missing_keys": expected.keys() - repeats.keys() - may_lack,
        "unexpected_keys": [*shapes.keys() - names.keys(), *(f"{name} again" for name in repeats if repeats[name] > 1)],
        "mismatched_keys": [(name,) for name, ours in names.items() if shapes[name] != expected[ours].shape],
    }
    require_exact_tensors(source, faults)
    return names, sorted({name for name, _ in stored} - shapes.keys())


def renamed_by(patterns: Mapping[str, str], name: str) -> str | None:
    """`name` with its start replaced according to the first pattern that matches, or None if none does."""
    matches = ((re.match(old, name), new) for old, new in patterns.items())
    return next((match.expand(new) + name[match.end() :] for match, new in matches if match), None)


def with_new_rows(table: Tensor, new_ids: list[int]) -> Tensor:
    """An embedding table with rows for `new_ids`. They lie near the mean, so the model's outputs hardly change."""
    if not new_ids:
        return table
    spread, mean = torch.std_mean(table[: min(new_ids)].float(), dim=0)
    noise = torch.randn(len(new_ids), len(mean), generator=torch.Generator().manual_seed(0))
    grown = pad(table, (0, 0, 0, max(0, max(new_ids) + 1 - len(table))))
    return grown.index_copy(0, torch.tensor(new_ids), (mean + NEW_ROW_SPREAD * spread * noise).to(table.dtype))


def write_renamed(source: Source, shards: list[str], names: Mapping[str, str], folder: Path, edit: Edit = dict) -> None:
    """Write the tensors that `names` gives a new name, as safetensors, with one shard in memory at a time."""
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards, 1):
        file = SAFE_WEIGHTS_NAME if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        sizes = _write_one(read_shard(source, shard), names, folder / file, edit)
        weight_map |= dict.fromkeys(sizes, file)
        size += sum(sizes.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_one(tensors: dict[str, Tensor], names: Mapping[str, str], path: Path, edit: Edit) -> dict[str, int]:
    renamed, starts = {}, set()
    for name in tensors.keys() & names.keys():
        tensor = tensors[name].contiguous()
        renamed[names[name]] = tensor.clone() if tensor.data_ptr() in starts else tensor  # safetensors has no ties
        starts.add(tensor.data_ptr())
    if renamed := edit(renamed):
        save_file(renamed, path, {"format": "pt"})
    return {name: tensor.nbytes for name, tensor in renamed.items()}
