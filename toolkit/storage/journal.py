"""The finished rounds of a benchmark, in one file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import FORMATS, upgraded

from .files import Json, require_writable
from .staging import write_text

Result = TypeVar("Result")


def read_journal(path: Path | None) -> Json | None:
    """In today's format. None if there is no such file."""
    if path is None or not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        content = {"format": stored["format"], "setup": dict(stored["setup"]), "results": dict(stored["results"])}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a leanvlm journal. Give another file name.") from error
    return upgraded("journal", content, path)


class Journal:
    """Remembers results by name. Without a path, it only passes them through."""

    def __init__(self, path: Path | None, setup: Json) -> None:
        self.path = path
        self.content: Json = {"format": FORMATS["journal"], "setup": json.loads(json.dumps(setup)), "results": {}}
        if path is not None:
            require_writable(path)
        if stored := read_journal(path):
            if changed := [name for name, value in self.content["setup"].items() if stored["setup"].get(name) != value]:
                raise InputError(
                    f"{path} is of a run with other {', '.join(changed)}. Give another file name, or delete it."
                )
            self.content["results"] = stored["results"]
        self._write()  # a full disk is found now, not after the first result

    def result(self, name: str, measure: Callable[[], Result]) -> Result:
        if name not in self.content["results"]:
            self.content["results"][name] = measure()
            self._write()
        return self.content["results"][name]

    def _write(self) -> None:
        if self.path is not None:
            write_text(self.path, json.dumps(self.content, indent=1))
