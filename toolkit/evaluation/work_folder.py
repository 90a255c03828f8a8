"""Keeping the finished pieces of a long measurement on disk, so that it resumes."""

import json
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from leanvlm.conversions.staging import needing_space, staged, write_text
from leanvlm.processors.checks import require_format

from ..files import Json, require_writable

FORMAT_VERSION = 1
JOURNAL_FORMAT = 1
Result = TypeVar("Result")


class WorkFolder:
    """Each file is named after all that it depends on, so a changed image or model never meets an old result."""

    def __init__(self, path: Path) -> None:
        self.path, mark = path, path / "leanvlm-work.json"
        require_writable(mark)
        if not mark.exists():
            write_text(mark, json.dumps({"format": FORMAT_VERSION}))
        try:
            version = json.loads(mark.read_text(encoding="utf-8-sig"))["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{mark} is damaged. Delete it, or give another --work folder.") from error
        require_format(version, FORMAT_VERSION, path)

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


def stored_setup(path: Path) -> Json:
    """A journal's. It is empty if the file is none, which `Journal` then explains."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(path.read_text(encoding="utf-8-sig"))["setup"])
    return {}


class Journal:
    """Remembers results by name. Without a path, it only passes them through."""

    def __init__(self, path: Path | None, setup: Json) -> None:
        self.path = path
        self.content: Json = {"format": JOURNAL_FORMAT, "setup": json.loads(json.dumps(setup)), "results": {}}
        if path is not None:
            require_writable(path)
            if path.exists():
                self._resume(path)
        self._write()  # a full disk is found now, not after the first result

    def _resume(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            version, setup, results = stored["format"], dict(stored["setup"]), dict(stored["results"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a leanvlm journal. Give another file name.") from error
        require_format(version, JOURNAL_FORMAT, path)
        if changed := [name for name, value in self.content["setup"].items() if setup.get(name) != value]:
            raise ValueError(
                f"{path} is of a run with other {', '.join(changed)}. Give another file name, or delete it."
            )
        self.content["results"] = results

    def result(self, name: str, measure: Callable[[], Result]) -> Result:
        if name not in self.content["results"]:
            self.content["results"][name] = measure()
            self._write()
        return self.content["results"][name]

    def _write(self) -> None:
        if self.path is not None:
            write_text(self.path, json.dumps(self.content, indent=1))
