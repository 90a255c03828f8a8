"""One error for a full disk, whichever library was writing."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUST_ERRNO = re.compile(r"\(os error (\d+)\)")  # safetensors and tokenizers give the number only in their words


class DiskFull(OSError):
    """Also a quota, or a limit on a file's size."""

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
