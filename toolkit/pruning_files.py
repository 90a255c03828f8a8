"""Settings in a file, as `leanvlm tune` writes them and `--pruning` reads them."""

import json
from pathlib import Path
from typing import Any

from .files import read_text, staged_file
from .models.pruning.methods import read_settings
from .models.pruning.settings import PruningSettings

FORMAT_VERSION = 1


def read_pruning(path: str | Path) -> PruningSettings:
    """Read a file of `leanvlm tune`, or one that holds just the fields of the settings."""
    text = read_text(Path(path))
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or make it anew.") from error
    if isinstance(values, dict) and "format" in values:
        if values["format"] != FORMAT_VERSION:
            raise ValueError(
                f"{path} is in format {values['format']!r}, and this code reads {FORMAT_VERSION}. Upgrade leanvlm."
            )
        values = values.get("pruning")
    if not isinstance(values, dict) or not values:
        raise ValueError(f'{path} holds no settings. Write them as {{"method": "auto"}}, or run leanvlm tune.')
    try:
        return read_settings(values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def write_pruning(path: Path, settings: PruningSettings, found: dict[str, Any]) -> None:
    """`found` says how the settings were chosen. It is for people; reading ignores it."""
    content = {"format": FORMAT_VERSION, "pruning": settings.to_dict(), "found": found}
    with staged_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
