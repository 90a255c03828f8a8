"""Finished pieces of an evaluation, each in a file named after all that it depends on.

So a run resumes, a new setting costs only its own work, and a changed image or model never meets an old result.
"""

import json
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..conversions.disk_space import needing_space
from ..files import require_writable, staged_file

FORMAT_VERSION = 1


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path, mark = path, path / "leanvlm-work.json"
        require_writable(mark)
        if not mark.exists():
            with staged_file(mark) as partial:
                partial.write_text(json.dumps({"format": FORMAT_VERSION}), encoding="utf-8")
        try:
            version = json.loads(mark.read_text(encoding="utf-8-sig"))["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{mark} is damaged. Delete it, or give another --work folder.") from error
        if version != FORMAT_VERSION:
            raise ValueError(f"{path} is in format {version!r}, and this code reads {FORMAT_VERSION}. Upgrade leanvlm.")

    def file(self, kind: str, key: Any, suffix: str) -> Path:
        with needing_space(self.path / kind):
            (self.path / kind).mkdir(exist_ok=True)
        return self.path / kind / f"{sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}{suffix}"

    def value(self, kind: str, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, as JSON holds it. A missing or damaged file is made anew."""
        file = self.file(kind, key, ".json")
        try:
            return json.loads(file.read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            text = json.dumps(make())
        with staged_file(file) as partial:
            partial.write_text(text, encoding="utf-8")
        return json.loads(text)

    def tensors(self, kind: str, key: Any, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        file = self.file(kind, key, ".safetensors")
        try:
            return load_file(file, backend="pread")  # mapping takes only paths that are UTF-8
        except (FileNotFoundError, SafetensorError):
            made = make()
        with staged_file(file) as partial:
            save_file(made, partial)
        return made
