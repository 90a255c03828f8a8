"""The files of a source checkpoint, in a folder or on the Hub."""

import json
import os
import posixpath
import shutil
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, try_to_load_from_cache
from transformers import GenerationConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from leanvlm.storage.staging import require_free

from ..utils.checks import InputError, require_valid_text
from .hub_source import Source, explained, find_file, from_pretrained, required_file, with_options

LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
REMOTE_CODE_KEYS = ("auto_map", "tokenizer_class", "processor_class")


def copy_files(source: Source, names: list[str], folder: Path, prefix: str = "") -> None:
    for name in names:
        shutil.copyfile(required_file(source, name), folder / f"{prefix}{name}")


def copy_licences(source: Source, folder: Path, prefix: str = "") -> None:
    """Copy the licence files, including those that an assembled source holds for its two parts."""
    names = [f"{part}{name}" for part in ("", "vision-", "text-") for name in LICENCE_FILES]
    copy_files(source, [name for name in names if find_file(source, name)], folder, prefix)
    find_file(source, "README.md")  # whose metadata name the licence
    _warn_if_unknown(source, ["README.md", *LICENCE_FILES], "the licence")


def optional_files(source: Source, names: Sequence[str]) -> list[str]:
    """Those of these settings files that the source has."""
    found = [name for name in names if find_file(source, name)]
    _warn_if_unknown(source, names, "some settings")
    return found


def _warn_if_unknown(source: Source, names: Sequence[str], what: str) -> None:
    """Warn of files that were not found, though the source may have them."""
    if Path(source).is_dir():
        return
    options = with_options(source).options
    cache, revision = Path(folder) if (folder := options.get("cache_dir")) else None, options.get("revision")
    paths = {name: posixpath.join(options.get("subfolder") or "", name) for name in names}
    unknown = [name for name in names if not try_to_load_from_cache(str(source), paths[name], cache, revision)]
    if unknown and not options.get("local_files_only"):  # behind a mirror, the cache may not record missing files
        with suppress(Exception):  # which HTTP library raises depends on huggingface_hub's version
            listed = HfApi().list_repo_files(str(source), revision=revision, token=options.get("token"))
            unknown = [name for name in unknown if paths[name] in listed]
    if unknown:
        warnings.warn(
            f"The result may lack {what} of {source}: the Hub could not be asked for {', '.join(unknown)}. "
            "Convert it again online, or from a folder that holds all its files.",
            stacklevel=2,
        )


def checked_target(out: str | os.PathLike[str], force: bool, *sources: Source) -> Path:
    """The folder to write, if it is free and holds neither a source nor the current folder."""
    target = Path(out).resolve()
    require_valid_text(str(target), f"path {target}")
    require_free(target, force)
    for what, path in (*(("the source", Path(source)) for source in sources), ("the current folder", Path.cwd())):
        if path.is_dir() and path.resolve().is_relative_to(target):
            raise InputError(f"Writing {target} would replace {what}. Choose another folder.")
    for source in sources if force and target.is_dir() else ():
        require_outside(target, _files_of(source))
    return target


def require_outside(target: Path, inputs: Iterable[str | Path]) -> None:
    """Replacing the folder `target` deletes all that it holds, and so breaks the links that lead there."""
    for file in map(Path, inputs):
        if any(path.resolve().is_relative_to(target.resolve()) for path in (file, file.parent)):
            raise InputError(f"Writing {target} would replace the input {file}. Choose another folder.")


def _files_of(source: Source) -> list[Path]:
    """The source's files, which may lie in a subfolder or the Hub's cache, and may be links."""
    try:
        return [*Path(required_file(source, "config.json")).parent.iterdir()]
    except (OSError, ValueError):  # it is reported when the config is read
        return []


def read_json(source: Source, name: str) -> dict[str, Any]:
    if not optional_files(source, [name]):
        return {}
    try:
        return dict(json.loads(Path(required_file(source, name)).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} of {source} is damaged ({error}). Download or copy it again.") from error


def set_ending(generation: GenerationConfig, stop_ids: Sequence[int], pad_id: int) -> None:
    """Have a `GenerationConfig` stop at `stop_ids` as well as at its own, and pad with `pad_id`."""
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [token for token in dict.fromkeys([*stop_ids, *own]) if token is not None] or None
    generation.pad_token_id, generation._from_model_config = pad_id, False


def plain_tokenizer(source: Source, vocab_size: int) -> PreTrainedTokenizerBase:
    """Load tokenizer.json with transformers' generic class, never with the source's remote code."""
    if not find_file(source, "tokenizer.json"):
        raise InputError(f"{source} has no tokenizer.json. Save the tokenizer beside the weights.")
    # The tokenizers library raises nothing narrower than Exception.
    with explained(f"The tokenizer of {source} does not load. Copy it again.", InputError, Exception):
        tokenizer = from_pretrained(PreTrainedTokenizerFast, source, trust_remote_code=False)
    if len(tokenizer) > vocab_size:
        raise InputError(
            f"The tokenizer of {source} has {len(tokenizer)} tokens, and its model {vocab_size}. "
            "Check that they belong together."
        )
    for key in REMOTE_CODE_KEYS:
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer
