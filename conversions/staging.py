"""Writing a folder whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from .disk_space import needing_space
from .model_paths import utf8_path


def require_free(target: Path, force: bool) -> None:
    """Refuse a target that holds anything, unless `force` allows replacing it."""
    if target.exists() and not target.is_dir():
        raise FileExistsError(f"{target} is a file. Give the name of a folder.")
    if not force and target.is_dir() and any(target.iterdir()):
        raise FileExistsError(f"{target} exists already. Choose another folder, or pass --force to replace it.")


@contextmanager
def staged_folder(target: Path, force: bool) -> Iterator[Path]:
    """Yield a folder beside `target`, which takes its place only if the block succeeds."""
    stem = f".{target.name:.40}.{uuid4().hex[:8]}"
    new, old = target.with_name(f"{stem}.partial"), target.with_name(f"{stem}.old")
    try:
        with needing_space(target):
            new.mkdir(parents=True)
            yield Path(utf8_path(str(new)))
        require_free(target, force)  # again: writing takes long
        if target.exists():
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise
    finally:
        shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
