"""Keeping the finished pieces of a long measurement on disk, so that it resumes."""

import json
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import FORMATS, require_readable

from .files import require_writable
from .staging import needing_space, staged, write_text

Result = TypeVar("Result")


class WorkFolder:
    """Each file is named after all that it depends on, so a changed image or model never meets an old result."""

    def __init__(self, path: Path) -> None:
        self.path, mark = path, path / "leanvlm-work.json"
        require_writable(mark)
        if not mark.exists():
            write_text(mark, json.dumps({"format": FORMATS["work"]}))
        try:
            version = json.loads(mark.read_bytes())["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{mark} is damaged. Delete it, or give another --work folder.") from error
        require_readable("work", version, path)

    def file(self, kind: str, key: object, suffix: str) -> Path:
        with needing_space(self.path / kind):
            (self.path / kind).mkdir(exist_ok=True)
        return self.path / kind / f"{sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}{suffix}"

    def value(self, kind: str, key: object, make: Callable[[], Result]) -> Result:
        """What `make` gives, as JSON holds it. A missing or damaged file is made anew."""
        file = self.file(kind, key, ".json")
        try:
            return json.loads(file.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            text = json.dumps(make())
        write_text(file, text)
        return json.loads(text)

    def tensors(self, kind: str, key: object, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        file = self.file(kind, key, ".safetensors")
        try:
            return load_file(file, backend="pread")  # mapping takes only paths that are UTF-8
        except (FileNotFoundError, SafetensorError):
            made = make()
        with staged(file) as partial:
            save_file(made, partial)
        return made
