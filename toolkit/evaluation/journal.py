"""Finished parts of a long measurement, kept on disk so that it can go on after an interruption."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..files import require_writable, write_durably

FORMAT_VERSION = 1


class Journal:
    """Remembers results by name. Without a path, it only passes them through."""

    def __init__(self, path: Path | None, setup: dict[str, Any]) -> None:
        self.path = path
        self.content: dict[str, Any] = {"format": FORMAT_VERSION, "setup": json.loads(json.dumps(setup)), "results": {}}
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
        if version != FORMAT_VERSION:
            raise ValueError(f"{path} is in format {version!r}, and this code reads {FORMAT_VERSION}. Upgrade leanvlm.")
        if changed := [name for name, value in self.content["setup"].items() if setup.get(name) != value]:
            raise ValueError(
                f"{path} is of a run with other {', '.join(changed)}. Give another file name, or delete it."
            )
        self.content["results"] = results

    def result(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.content["results"]:
            self.content["results"][name] = measure()
            self._write()
        return self.content["results"][name]

    def _write(self) -> None:
        if self.path is not None:
            text = json.dumps(self.content, indent=1)
            write_durably(self.path, lambda partial: partial.write_text(text, encoding="utf-8"))
