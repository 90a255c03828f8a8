"""The files of a source checkpoint, in a folder or on the Hub."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.utils import cached_file

from .loading import Source
from .staging import require_free

LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
REMOTE_CODE_KEYS = ("auto_map", "tokenizer_class", "processor_class")


def find_file(source: Source, name: str) -> str | None:
    return cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def copy_files(source: Source, names: list[str], folder: Path, prefix: str = "") -> None:
    for name in names:
        shutil.copyfile(cached_file(source, name), folder / f"{prefix}{name}")


def copy_licences(source: Source, folder: Path, prefix: str = "") -> None:
    """Also those that an assembled source holds for its two parts."""
    names = [f"{part}{name}" for part in ("", "vision-", "text-") for name in LICENCE_FILES]
    copy_files(source, [name for name in names if find_file(source, name)], folder, prefix)


def checked_target(out: str | os.PathLike[str], force: bool, *sources: Source) -> Path:
    """The folder to write, if it is free and holds neither a source nor the current folder."""
    target = Path(out).resolve()
    require_free(target, force)
    for what, path in (*(("the source", Path(source)) for source in sources), ("the current folder", Path.cwd())):
        if path.is_dir() and path.resolve().is_relative_to(target):
            raise ValueError(f"Writing {target} would replace {what}. Choose another folder.")
    return target


def read_json(source: Source, name: str) -> dict[str, Any]:
    path = find_file(source, name)
    try:
        return {} if path is None else dict(json.loads(Path(path).read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} of {source} is damaged ({error}). Download or copy it again.") from error


def plain_tokenizer(source: Source, vocab_size: int) -> Any:
    """The plain class on the source's tokenizer.json, in place of a class of the source's own."""
    if not find_file(source, "tokenizer.json"):
        raise ValueError(f"{source} has no tokenizer.json. Save the tokenizer beside the weights.")
    try:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ValueError(f"The tokenizer of {source} does not load. Copy it again. Cause: {error}") from error
    if len(tokenizer) > vocab_size:
        raise ValueError(
            f"The tokenizer of {source} has {len(tokenizer)} tokens, and its model {vocab_size}. "
            "Check that they belong together."
        )
    for key in REMOTE_CODE_KEYS:
        tokenizer.init_kwargs.pop(key, None)
    return tokenizer
