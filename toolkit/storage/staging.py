"""Writing a file or a folder atomically, with one error for a full disk whichever library was writing."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUST_ERRNO = re.compile(r"\(os error (\d+)\)")  # safetensors and tokenizers give the number only in their messages


class DiskFull(OSError):
    """The disk is full, or a quota or a file-size limit is reached."""

    def __str__(self) -> str:
        return str(self.strerror)


@contextmanager
def needing_space(what: object) -> Iterator[None]:
    """Raises `DiskFull`, naming `what`, if the block runs out of space. Other errors pass."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        worded = RUST_ERRNO.search(str(error))
        number = getattr(error, "errno", None) or (worded and int(worded[1]))
        if not isinstance(number, int) or number not in NO_SPACE:
            raise
        raise DiskFull(
            number,
            f"Cannot write {what}: {os.strerror(number)}. Nothing that was stored is lost. "
            "Free some disk space, and run the same command again.",
        ) from error


def require_free(target: Path, force: bool) -> None:
    """Refuse a target that holds anything, unless `force` allows replacing it."""
    if target.exists() and not target.is_dir():
        raise FileExistsError(f"{target} is a file. Give the name of a folder.")
    if not force and target.is_dir() and any(target.iterdir()):
        raise FileExistsError(f"{target} exists already. Choose another folder, or pass --force to replace it.")


def partial_path(target: Path) -> Path:
    """A hidden name beside `target`. It keeps the suffix, from which writers of images take their format."""
    return target.with_name(f".{uuid4().hex[:8]}.partial{target.suffix:.16}")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a new path. The file or folder that the block makes there replaces `target` only if the block succeeds.

    A file is synced to the disk first, and keeps the permissions of the one that it replaces.
    """
    new, old = partial_path(target), target.with_name(f".{uuid4().hex[:8]}.old")
    try:
        with needing_space(target):
            yield new
            if new.is_file():
                with new.open("rb+") as file:
                    os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, new)
                new.replace(target)
            else:
                if target.exists():  # a folder cannot be replaced in one step
                    target.rename(old)
                new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        if new.is_file():
            new.unlink()
        shutil.rmtree(new, ignore_errors=True)
        raise
    shutil.rmtree(old, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with staged(target) as partial:
        partial.write_bytes(text.encode())


@contextmanager
def staged_folder(target: Path, force: bool) -> Iterator[Path]:
    """`staged` for a model's folder, which replaces one that holds anything only with `force`."""
    with staged(target) as new:
        new.mkdir(parents=True)
        yield new
        require_free(target, force)  # again: writing takes long
