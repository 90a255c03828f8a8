"""How long work says how it goes."""

from typing import Any, Protocol

from tqdm import tqdm


class Reporter(Protocol):
    """The commands give their terminal."""

    def say(self, *lines: str) -> None: ...

    def progress_bar(self, title: str, unit: str, **options: Any) -> tqdm: ...
