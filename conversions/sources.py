"""The files of a source checkpoint, in a folder or on the Hub."""

import shutil
from pathlib import Path

from transformers.utils import cached_file

from .loading import Source

LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")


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


def require_apart(target: Path, *sources: Source) -> None:
    for what, path in (*(("the source", Path(source)) for source in sources), ("the current folder", Path.cwd())):
        if path.is_dir() and path.resolve().is_relative_to(target):
            raise ValueError(f"Writing {target} would replace {what}. Choose another folder.")
