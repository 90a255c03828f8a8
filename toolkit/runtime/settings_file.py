"""Files of pruning settings."""

import json
from pathlib import Path

from leanvlm.models.pruning.methods import read_settings
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.utils.checks import InputError
from leanvlm.utils.migrations import FORMATS, upgraded

from ..storage.files import Json, read_text
from ..storage.staging import write_text


def read_pruning(path: str | Path) -> PruningSettings:
    """Read a file of `leanvlm tune`, or one that holds just the fields of the settings."""
    text = read_text(Path(path))
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or make it anew.") from error
    stored = values if isinstance(values, dict) and "format" in values else {"pruning": values}
    values = upgraded("settings", stored, path).get("pruning")
    if not isinstance(values, dict) or not values:
        raise InputError(f'{path} holds no settings. Write them as {{"method": "auto"}}, or run leanvlm tune.')
    try:
        return read_settings(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def write_pruning(path: Path, settings: PruningSettings, found: Json) -> None:
    """`found` says how the settings were chosen. It is for people; reading ignores it."""
    content = {"format": FORMATS["settings"], "pruning": settings.to_dict(), "found": found}
    write_text(path, json.dumps(content, indent=2) + "\n")
