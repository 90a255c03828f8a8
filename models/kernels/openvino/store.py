"""Keeping on disk, for later runs, what has been made of a model's weights."""

import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from zlib import crc32

import numpy as np
import torch
from huggingface_hub import constants
from torch import Tensor

KEPT = 8  # files, two for each model
CHECKSUM = 4  # bytes. They end a file, so that its data stay aligned


class Stored:
    """Bytes that are mapped from a file, or in memory if none could be written."""

    def __init__(self, data: np.ndarray, mapping: mmap.mmap | None = None) -> None:
        self.data, self._mapping = data, mapping

    def release(self) -> None:
        """Take the file's pages out of this process's memory. Those that are read again come back by themselves.

        A graph's first run copies its weights into the kernels' layout. It never frees the originals, nor reads them.
        """
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)


def stored_once(make: Callable[[], np.ndarray], weights: Iterable[Tensor], *facts: object) -> Stored:
    """The bytes that `make` gives for these weights and facts, from the disk if an earlier run has made them."""
    file = Path(constants.HF_ASSETS_CACHE, "leanvlm", "openvino", _digest(weights, facts))
    if stored := _mapped(file):
        return stored
    made = make()
    with suppress(OSError):  # then each run makes them
        _keep(made, file)
    return _mapped(file) or Stored(made)


def _digest(weights: Iterable[Tensor], facts: object) -> str:
    """Of all that the bytes depend on, the code that makes them included."""
    digest = sha256(repr(facts).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    for weight in weights:
        digest.update(weight.detach().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _mapped(file: Path) -> Stored | None:
    """None if it is missing or damaged, which OpenVINO would not notice."""
    try:
        with file.open("rb") as stream:
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)  # OpenVINO refuses read-only arrays
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    with suppress(OSError):
        os.utime(file)
    stored = Stored(np.frombuffer(mapping, np.uint8)[:-CHECKSUM], mapping)
    is_whole = len(stored.data) and mapping[-CHECKSUM:] == _checksum(stored.data)
    stored.release()
    return stored if is_whole else None


def _checksum(data: np.ndarray) -> bytes:
    return crc32(data.data).to_bytes(CHECKSUM)


def _keep(data: np.ndarray, file: Path) -> None:
    """No file is ever written in place, since other processes may have mapped it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    for old in sorted(file.parent.iterdir(), key=os.path.getmtime, reverse=True)[KEPT - 1 :]:
        old.unlink()
    with NamedTemporaryFile(dir=file.parent, delete=False) as staged:
        staged.writelines([data.data, _checksum(data)])
    Path(staged.name).replace(file)
